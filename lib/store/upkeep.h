// The store's background work: loading, syncing, expiry, eviction, repair and scrubbing. Thread-safe.
#pragma once

#include <thread>

#include "store/leases.h"
#include "store/loader.h"
#include "store/pins.h"
#include "store/scrubber.h"

namespace statecache::store {

class Upkeep {
 public:
  Upkeep(Core& core, Syncer& syncer, Leases& leases, Pins& pins)
      : core_(core), syncer_(syncer), leases_(leases), pins_(pins), loader_(core, syncer), scrubber_(core) {}
  Upkeep(const Upkeep&) = delete;
  Upkeep& operator=(const Upkeep&) = delete;
  // Stops the threads, and flushes.
  ~Upkeep();

  // Returns once lookups are right. Without `background`, it also loads everything.
  Status open(bool background);

  // One round of all but syncing.
  void run_round();
  // Evicts down to the capacity.
  void enforce_capacity();
  // Syncs everything, with recency and the reasons for removals.
  Status flush();

 private:
  Status finish_loading();
  void repair_index();
  void measure_overhead();
  void save_usage();
  Status save_demand();
  void repeat(const std::function<std::chrono::milliseconds()>& interval, const std::function<void()>& work);

  Core& core_;
  Syncer& syncer_;
  Leases& leases_;
  Pins& pins_;
  bool opened_ = false;
  std::mutex flush_mutex_;
  uint64_t saved_demand_tick_ = 0;  // under flush_mutex_

  std::mutex round_mutex_;  // guards the next six
  Loader loader_;
  Scrubber scrubber_;
  bool loaded_ = false;
  bool rebuilding_ = false;
  uint64_t rounds_ = 0;
  struct {
    uint64_t overhead_bytes = 0;
    uint64_t files = UINT64_MAX;
  } last_compaction_;

  std::vector<std::thread> threads_;
};

}  // namespace statecache::store
