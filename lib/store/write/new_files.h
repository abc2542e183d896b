// The space and the names of block files that are being written, for puts, imports and copies alike.
#pragma once

#include "store/disk/file_ids.h"
#include "store/disk/write_back.h"
#include "store/write/syncer.h"

namespace statecache::store {

// Thread-safe. It borrows everything.
class FileAllocator {
 public:
  FileAllocator(const DataDir& dir, FileIds& ids, SpaceBudget& budget, Committer& committer, Syncer& syncer,
                FileDeleter& deleter, DiskHealth& health)
      : dir_(dir),
        ids_(ids),
        budget_(budget),
        committer_(committer),
        syncer_(syncer),
        deleter_(deleter),
        health_(health),
        write_back_(dir) {}

  // Before a writer plans its files. It waits for a sync if too much is unsynced, and measures the disk.
  Status prepare();
  // Only measures the disks, and fails if the store takes no writes.
  Status check_disk();
  void measure_space();

 private:
  friend class NewFiles;

  const DataDir& dir_;
  FileIds& ids_;
  SpaceBudget& budget_;
  Committer& committer_;
  Syncer& syncer_;
  FileDeleter& deleter_;
  DiskHealth& health_;
  WriteBack write_back_;
};

// What a writer's claim on the disks rests on. A plain value.
struct WriteIntent {
  bool needs_disk = false;  // otherwise its files go to the memory tier, if there is one
  // Under disk_write_budget, the short key of the block whose chance of a reuse decides. Without one, the
  // writer insists.
  std::optional<uint64_t> first_key;
};

// One writer's files. Those that never enter the tree go to the deleter at its end. Calls for different files
// are thread-safe, and so is claim().
class NewFiles {
 public:
  NewFiles(FileAllocator& allocator, std::string namespace_name, size_t count);
  // For the one file of an extent that is moving. Its space is reserved already.
  NewFiles(FileAllocator& allocator, const Extent& moving);
  NewFiles(const NewFiles&) = delete;
  NewFiles& operator=(const NewFiles&) = delete;
  ~NewFiles();

  uint64_t id_of(size_t file) const { return first_id_ + file; }
  // Once it is placed.
  VolumeId volume_of(size_t file) const { return files_[file].volume.value(); }

  // Doesn't wait for room: eviction starts in the background.
  Status reserve(uint64_t bytes, const WriteIntent& intent);
  // Chooses the volume for a file of about that size. It waits until eviction has made the room on one.
  Status place(size_t file, uint64_t bytes);
  // Before that many more bytes are written to a placed file. It waits until the room is really there.
  Status claim(size_t file, uint64_t bytes);
  // For writing. The first call creates it.
  Result<VolumeFile> open(size_t file);
  // For a file that someone else creates.
  void note_created(size_t file) { files_[file].state = State::Created; }
  Result<FinishedFile> finish(const VolumeFile& file, uint64_t offset, Footer footer);
  // For the committer's thread, once those of the files have entered the tree.
  void keep(std::span<const ExtentPtr> extents);

 private:
  enum class State : uint8_t { Absent, Created, Kept };
  struct File {
    State state = State::Absent;
    std::optional<VolumeId> volume;
  };

  Status admit_to_disk(uint64_t bytes);
  // False if nothing more can be evicted first. It also waits for the deletions on `volume`.
  Result<bool> wait_for_room(const std::function<Result<bool>()>& attempt, std::optional<VolumeId> volume);

  FileAllocator& allocator_;
  Reservation reservation_;
  WriteIntent intent_;
  const uint64_t first_id_;
  std::vector<File> files_;
};

}  // namespace statecache::store
