#include "store/admin/maintenance.h"

#include "store/admin/remover.h"
#include "store/disk/state_file.h"

namespace statecache::store {
namespace {

constexpr std::chrono::milliseconds kRoundInterval{500};
constexpr uint64_t kRoundsPerUsageSave = 20;
constexpr uint64_t kRoundsPerPolicySave = 600;
constexpr size_t kMaxUnusedManifests = 16;
// A store with an index this small is loaded in the blink of an eye, and its first answers are then complete.
// RocksDB's own estimate of its keys won't do: it is near zero for tables that it hasn't read yet.
constexpr uint64_t kMaxOverheadLoadedAtOnce = 1 << 20;
// Generous sizes of what the index holds.
constexpr uint64_t kIndexBytesPerFile = 1024;
constexpr uint64_t kIndexBytesPerNode = 128;

}  // namespace

Status Maintenance::start(bool loads_all) {
  SC_TRY(manifests_.open());
  SC_ASSIGN(const auto removals, load_state<std::vector<Removal>>(dir_.path_of(kHistoryFile)));
  for (const Removal& removal : removals) {
    history_.add(removal);
  }
  SC_ASSIGN(auto policy, load_state<eviction::PolicyState>(dir_.path_of(kPolicyFile)));
  saved_policy_tick_ = policy.now;
  SC_ASSIGN(const auto ghosts, load_state<eviction::GhostState>(dir_.path_of(kGhostsFile)));
  committer_.call(
      [&](Catalog& catalog) { catalog.evictor().restore_policy(catalog.tree(), std::move(policy), ghosts); });
  SC_ASSIGN(const WriteBalance balance, load_state<WriteBalance>(dir_.path_of(kWriteBalanceFile)));
  budget_.restore(settings_.get()->daily_write_bytes > 0 ? balance : WriteBalance());
  SC_TRY(recovery_.open());
  const uint64_t overhead_bytes = dir_.measure_overhead_bytes();
  budget_.set_overhead(dir_.home().id(), overhead_bytes);
  allocator_.measure_space();
  if (loads_all || !recovery_.has_totals() || overhead_bytes <= kMaxOverheadLoadedAtOnce) {
    SC_TRY(finish_loading());
    enforce_limits();
  }
  syncer_.start();
  leases_thread_.repeat([] { return kRoundInterval; },
                        [this] {
                          leases_.release_expired();
                          disks_.watch();
                        });
  rounds_thread_.repeat([] { return kRoundInterval; }, [this] { run_round(); });
  return {};
}

Status Maintenance::finish_loading() {
  SC_TRY(recovery_.finish());
  SC_TRY(pins_.load());
  (void)pins_.sweep();  // a round tries again
  measure_overhead();
  expire();
  committer_.call([](Catalog& catalog) { catalog.evictor().start(); });
  loader_.finish();
  scrubber_.start();
  return {};
}

void Maintenance::run_round() {
  // Before any repair, which closes the index for a moment: lookups read it until it is loaded.
  if (const Status loaded = loader_.is_loading() ? finish_loading() : Status();
      !loaded && !loader_.is_stopping()) {
    log::error("can't load the store yet: {}", loaded.error().message);
  }
  has_new_home_ |= !loader_.is_loading() && disks_.run_round();
  repair_index();
  if (loader_.is_loading()) {
    return;
  }
  (void)pins_.sweep();  // it tries again in the next round
  // A few are kept, so that a miss under one can still say that its state was evicted or expired.
  if (manifests_.size() > committer_.summary().manifests + kMaxUnusedManifests) {
    remove_unused_manifests(manifests_, map_);
  }
  measure_overhead();
  expire();
  if (++rounds_ % kRoundsPerUsageSave == 0) {
    save_usage();
    (void)save_write_balance();  // it tries again next time
  }
  if (rounds_ % kRoundsPerPolicySave == 0) {
    (void)save_policy();  // it tries again next time
  }
}

void Maintenance::expire() {
  while (committer_.call([](Catalog& catalog) { return catalog.evictor().expire(catalog.tree()); })) {
  }
}

void Maintenance::enforce_limits() {
  allocator_.measure_space();
  while (committer_.evict() == Evictor::Outcome::More) {
  }
  deleter_.wait_for_all();
}

void Maintenance::repair_index() {
  if (!database_.writable() && !database_.corrupt() && !has_new_home_) {
    if (const Status opened = committer_.open_index(); !opened) {
      health_.note_failure(opened.error());
    }
  }
  if (!loader_.is_loading() && (database_.corrupt() || must_rebuild_ || has_new_home_)) {
    must_rebuild_ =
        !rebuilder_.rebuild(has_new_home_ ? "it has moved to another disk" : "the index is corrupt", 0);
    has_new_home_ = has_new_home_ && must_rebuild_;
  }
  if (!health_.check_writable() && !must_rebuild_ && dir_.home().create_layout() && database_.writable() &&
      syncer_.sync_all()) {
    health_.note_recovery();
  }
}

// Removed extents take room in the index until it is compacted, which matters once the capacity is small.
void Maintenance::measure_overhead() {
  uint64_t bytes = dir_.measure_overhead_bytes();
  const Totals totals = committer_.summary().totals;
  const uint64_t needed_bytes = totals.files() * kIndexBytesPerFile + totals.blocks * kIndexBytesPerNode;
  const bool is_bloated =
      bytes > settings_.get()->capacity_bytes / 8 && bytes > 2 * needed_bytes + kMinCapacityBytes / 2;
  // Directories never shrink, so compacting again helps only after a change.
  if (is_bloated &&
      (bytes > last_compaction_.overhead_bytes * 3 / 2 || totals.files() < last_compaction_.files / 2)) {
    database_.compact();
    bytes = dir_.measure_overhead_bytes();
    last_compaction_ = {bytes, totals.files()};
  }
  budget_.set_overhead(dir_.home().id(), bytes);
  allocator_.measure_space();
}

// While the index takes no writes, these would only pile up in memory.
void Maintenance::save_usage() {
  while (database_.writable() &&
         committer_.call([](Catalog& catalog) { return catalog.evictor().save_usage(catalog.tree()); })) {
  }
}

Status Maintenance::save_policy() {
  const auto policy = committer_.call([&](Catalog& catalog) {
    Evictor& evictor = catalog.evictor();
    return evictor.policy_tick() == saved_policy_tick_ ? std::nullopt
                                                       : std::optional(evictor.policy_state(catalog.tree()));
  });
  if (policy) {
    SC_TRY(save_state(dir_.path_of(kPolicyFile), *policy));
    const auto ghosts = committer_.call([](Catalog& catalog) { return catalog.evictor().ghost_state(); });
    SC_TRY(save_state(dir_.path_of(kGhostsFile), ghosts));
    saved_policy_tick_ = policy->now;
  }
  return {};
}

Status Maintenance::save_history() {
  const std::vector<Removal> removals = history_.oldest_first();
  const std::string path = dir_.path_of(kHistoryFile);
  return removals.empty() ? util::remove_file(path) : save_state(path, removals);
}

Status Maintenance::save_write_balance() {
  return budget_.limits_writes() ? save_state(dir_.path_of(kWriteBalanceFile), budget_.write_balance())
                                 : Status();
}

Status Maintenance::flush() {
  save_usage();
  SC_TRY(syncer_.sync_all());
  return rounds_thread_.call([&]() -> Status {
    if (!loader_.is_loading()) {
      disks_.copy_now();
    }
    SC_TRY(save_policy());
    SC_TRY(save_write_balance());
    return save_history();
  });
}

}  // namespace statecache::store
