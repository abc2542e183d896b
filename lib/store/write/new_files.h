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
  // Only measures the disk, and fails if it takes no writes.
  Status check_disk();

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

// One writer's files. Those that never enter the tree go to the deleter at its end. claim() is thread-safe,
// and so are calls for different files.
class NewFiles {
 public:
  NewFiles(FileAllocator& allocator, std::string namespace_name, size_t count);
  NewFiles(const NewFiles&) = delete;
  NewFiles& operator=(const NewFiles&) = delete;
  ~NewFiles();

  uint64_t id_of(size_t file) const { return first_id_ + file; }

  // Never waits: eviction starts in the background.
  Status reserve(uint64_t bytes);
  // Before that many more bytes are written. It waits until eviction has made the room.
  Status claim(uint64_t bytes);
  // For writing. The first call creates it.
  Result<util::File> open(size_t file);
  Result<FinishedFile> finish(const util::File& file, uint64_t offset, Footer footer);

  // For the committer's thread, once those of the files have entered the tree.
  void keep(std::span<const ExtentPtr> extents);

 private:
  enum class State : uint8_t { Absent, Created, Kept };

  FileAllocator& allocator_;
  Reservation reservation_;
  const uint64_t first_id_;
  std::vector<State> states_;
};

}  // namespace statecache::store
