// What the store's parts share, and the lock that guards it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "store/clears.h"
#include "store/data_dir.h"
#include "store/manifest_registry.h"
#include "store/prefix_tree.h"
#include "store/settings.h"

namespace statecache::store {

struct Core {
  Core(DataDir directory, const Settings& initial);

  // Thread-safe.
  const DataDir dir;
  Index index;
  ManifestRegistry manifests;
  std::atomic<uint64_t> written_bytes = 0;  // what puts in flight have on the disk already
  std::atomic<bool> stopping = false;       // long work gives up

  // The rest is for the holder of a TreeLock.
  std::mutex mutex;
  std::condition_variable changed;  // loading, clearing, settings or stopping
  Settings settings;
  PrefixTree tree;
  Clears clears;
  Counters counters;
  bool loading = true;          // until the tree holds the whole index
  bool clearing = false;        // puts wait meanwhile, so that they don't build on what is going
  uint64_t overhead_bytes = 0;  // all on the disk but block files
  DiskSpace disk;               // as last measured
  uint64_t last_file_id = 0;
  std::string write_failure;  // why puts are refused; empty if they aren't

  // Fails with Busy once `stopping` is set. It needs no lock.
  Status check_running() const;
  // Microseconds since 1970. Never the same twice, so that it orders uses.
  int64_t now_us();
  // The first of `count` consecutive ids that no file has had.
  uint64_t take_file_ids(uint64_t count);

 private:
  int64_t last_now_us_ = 0;
};

// Its end also writes the tree's changes to the index and deletes the files that nothing refers to any
// more, once others can have the lock.
class TreeLock {
 public:
  explicit TreeLock(Core& core) : core_(core), lock_(core.mutex) {}
  TreeLock(const TreeLock&) = delete;
  TreeLock& operator=(const TreeLock&) = delete;
  ~TreeLock();

  // Waits for loading and any clear to end, and fails with Busy after kMaxSettleWait. Call it before any
  // change.
  Status wait_until_settled();

 private:
  Core& core_;
  std::unique_lock<std::mutex> lock_;
};

constexpr std::chrono::seconds kMaxSettleWait{20};
constexpr size_t kEntriesPerStep = 256;  // that long work changes under one hold of the lock

// Removes an entry whose file failed a check. False if it is gone already. Takes the lock.
bool drop_damaged(Core& core, const EntryRef& entry, const Error& cause);

// Refuses puts until the disk takes writes again. Takes the lock.
void note_write_failure(Core& core, const Error& cause);

}  // namespace statecache::store
