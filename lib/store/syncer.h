// Brings puts to the disk in order: files, their directories, then the index's watermark. Thread-safe.
#pragma once

#include <deque>

#include "store/core.h"
#include "store/write_back.h"

namespace statecache::store {

// A put that finds more than this unsynced waits for a sync first.
constexpr uint64_t kMaxUnsyncedBytes = uint64_t{2} << 30;

class Syncer {
 public:
  explicit Syncer(Core& core) : core_(core) {}

  // The watermark that the index is known to have reached once. An index with a lower one has lost writes.
  Result<uint64_t> read_witness() const;

  // These three are for the holder of the tree's lock.
  void start_at(uint64_t watermark);
  // Journals a put. One found at the start keeps its sequence number; a new one has 0.
  void add(JournalRecord put, uint64_t bytes);
  uint64_t unsynced_bytes() const { return unsynced_bytes_; }

  // Returns once every put so far would survive power loss. A put whose files can't be synced is removed.
  // With `always`, the index is synced even if no put is waiting.
  Status sync(bool always);

  // A watermark says that the index is whole. So syncs wait while the result is held, and fail after that
  // unless the rebuild has ended.
  std::unique_lock<std::mutex> begin_rebuild();
  // For the holder of that lock and the tree's.
  void end_rebuild();

  WriteBack& write_back() { return write_back_; }

 private:
  struct Pending {
    JournalRecord put;
    uint64_t bytes = 0;
  };

  Status sync_locked(bool always);
  Status sync_files(const std::vector<JournalRecord>& puts);
  void write_witness(uint64_t watermark) const;

  Core& core_;
  WriteBack write_back_{core_.dir};
  std::mutex sync_mutex_;  // taken before the tree's lock
  bool rebuilding_ = false;
  // Under the tree's lock.
  std::deque<Pending> pending_;
  uint64_t unsynced_bytes_ = 0;
  uint64_t watermark_ = 0;
  uint64_t last_sequence_ = 0;
};

// Removes those of a put's entries that are still live, tail first. For the holder of the tree's lock.
void remove_put(PrefixTree& tree, const JournalRecord& put, StopReason reason);

}  // namespace statecache::store
