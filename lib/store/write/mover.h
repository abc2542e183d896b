// Moves block files, on threads of its own: from the memory to a disk when the Evictor says so, and off a
// disk that is draining or over its capacity. Thread-safe.
//
// A file is copied and synced, the index is synced with its new volume, and only then is the old one deleted.
// So a crash at any step leaves it whole where the index has it. Readers that have it open read on.
#pragma once

#include <map>
#include <thread>

#include "store/write/new_files.h"

namespace statecache::store {

class Mover {
 public:
  // It borrows them all.
  Mover(const DataDir& dir, const ExtentMap& map, SpaceBudget& budget, RefTracker& refs,
        FileAllocator& allocator, Committer& committer, FileDeleter& deleter, DiskHealth& health);
  ~Mover();

  // Returns once those of the extents that are still stored are on a disk, and all above them.
  Status persist(std::span<const ExtentPtr> extents);
  // Writes what the memory holds, the most valuable first, as far as the disks and the write budget take it.
  void save_memory(const std::function<bool()>& may_go_on);

 private:
  struct Move;

  void run();
  bool move_some();
  Status begin(Move& move);
  static void finish(Catalog& catalog, Move& move);
  void relieve_disks();
  // False if no further batch has ended within kMaxWait.
  bool await_batch(uint64_t batches_before);
  uint64_t batches();

  const DataDir& dir_;
  const ExtentMap& map_;
  SpaceBudget& budget_;
  RefTracker& refs_;
  FileAllocator& allocator_;
  Committer& committer_;
  FileDeleter& deleter_;
  DiskHealth& health_;

  util::Mutex mutex_;
  util::CondVar batch_ended_;
  uint64_t batches_ SC_GUARDED_BY(mutex_) = 0;
  util::Guarded<Error> last_failure_;
  std::atomic<bool> is_stopping_ = false;
  // These two are for its thread. Each source and target have a copier, so a stall holds up no other pair.
  size_t next_shard_ = 0;
  std::map<std::pair<VolumeId, VolumeId>, util::WorkerThread> copiers_;
  std::thread thread_;  // none with a single volume
};

}  // namespace statecache::store
