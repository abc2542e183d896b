// Lookups on their way to the evictor, so that a lookup never waits for the committer. Thread-safe. When it
// is full it drops them, which costs only the eviction order's accuracy.
#pragma once

#include "eviction/ghost_caches.h"
#include "store/index/path.h"
#include "util/mutex.h"

namespace statecache::store {

// A lookup or a put, as the eviction policy sees it. A plain value.
struct Access {
  struct Use {
    ExtentPtr extent;
    uint32_t key = 0;           // the place among `keys` of the node whose rank it takes
    uint8_t discount_log2 = 0;  // as in EvictionRank
    bool is_hit = true;         // otherwise the prompt follows it, but the hit ends before it
  };

  std::vector<uint64_t> keys;  // short ones: of the prompt's stored nodes, then of the blocks after those
  size_t stored = 0;           // how many of the first were in the store
  bool ends_short = false;     // its last block isn't full
  std::vector<Use> uses;
  Path path;  // empty for keyed blocks

  // For the ghost caches.
  std::string namespace_name;
  std::optional<Manifest> manifest;
  std::vector<eviction::Cell> cells;
};

class AccessLog {
 public:
  explicit AccessLog(util::Event& committer) : committer_(committer) {}

  void add(Access access) {
    size_t count = 0;
    {
      const util::MutexLock lock(mutex_);
      if (keys_ < kMaxKeys) {
        keys_ += kKeysPerAccess + access.keys.size() + access.cells.size();
        accesses_.push_back(std::move(access));
      }
      count = accesses_.size();
    }
    // The committer looks by itself before long, and before any change. Waking it costs more than a lookup.
    if (count == kAccessesPerWake) {
      committer_.signal();
    }
  }

  std::vector<Access> take() {
    const util::MutexLock lock(mutex_);
    keys_ = 0;
    return std::exchange(accesses_, {});
  }

 private:
  static constexpr size_t kAccessesPerWake = 64;
  static constexpr size_t kMaxKeys = 1 << 19;
  static constexpr size_t kKeysPerAccess = 16;  // stands for its fixed size

  util::Event& committer_;
  util::Mutex mutex_;
  std::vector<Access> accesses_ SC_GUARDED_BY(mutex_);
  size_t keys_ SC_GUARDED_BY(mutex_) = 0;
};

}  // namespace statecache::store
