// The store's periodic work, on two threads of its own. One only ends leases and watches the disks, so that
// nothing can delay that. The other finishes loading, and then expires, measures, saves and repairs.
// Thread-safe.
#pragma once

#include "store/admin/disk_keeper.h"
#include "store/admin/pin_keeper.h"
#include "store/read/lease_table.h"
#include "store/recovery/recovery.h"
#include "store/recovery/scrubber.h"

namespace statecache::store {

class Maintenance {
 public:
  // It borrows them all.
  Maintenance(const DataDir& dir, const SharedSettings& settings, Database& database, const ExtentMap& map,
              RemovalHistory& history, ManifestRegistry& manifests, SpaceBudget& budget, LeaseTable& leases,
              Committer& committer, Syncer& syncer, FileDeleter& deleter, DiskHealth& health,
              IndexLoader& loader, Recovery& recovery, IndexRebuilder& rebuilder, PinKeeper& pins,
              Scrubber& scrubber, FileAllocator& allocator, DiskKeeper& disks)
      : dir_(dir),
        settings_(settings),
        database_(database),
        map_(map),
        history_(history),
        manifests_(manifests),
        budget_(budget),
        leases_(leases),
        committer_(committer),
        syncer_(syncer),
        deleter_(deleter),
        health_(health),
        loader_(loader),
        recovery_(recovery),
        rebuilder_(rebuilder),
        pins_(pins),
        scrubber_(scrubber),
        allocator_(allocator),
        disks_(disks) {}

  // Opens the store, and returns once it can serve. With `loads_all`, only once it is loaded.
  Status start(bool loads_all);

  // Returns once the store is within its capacity and quotas, on the disk too, or nothing more may go.
  void enforce_limits();
  // Syncs everything, with recency and the reasons for removals.
  Status flush();

 private:
  Status finish_loading();
  void run_round();
  void repair_index();
  void measure_overhead();
  void expire();
  void save_usage();
  Status save_policy();
  Status save_history();
  Status save_write_balance();

  const DataDir& dir_;
  const SharedSettings& settings_;
  Database& database_;
  const ExtentMap& map_;
  RemovalHistory& history_;
  ManifestRegistry& manifests_;
  SpaceBudget& budget_;
  LeaseTable& leases_;
  Committer& committer_;
  Syncer& syncer_;
  FileDeleter& deleter_;
  DiskHealth& health_;
  IndexLoader& loader_;
  Recovery& recovery_;
  IndexRebuilder& rebuilder_;
  PinKeeper& pins_;
  Scrubber& scrubber_;
  FileAllocator& allocator_;
  DiskKeeper& disks_;

  // For rounds_thread_.
  bool must_rebuild_ = false;
  bool has_new_home_ = false;  // and no index there yet
  uint64_t rounds_ = 0;
  uint64_t saved_policy_tick_ = 0;
  struct {
    uint64_t overhead_bytes = 0;
    uint64_t files = UINT64_MAX;
  } last_compaction_;

  // Last, so that they end first.
  util::WorkerThread leases_thread_;
  util::WorkerThread rounds_thread_;
};

}  // namespace statecache::store
