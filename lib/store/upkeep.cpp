#include "store/upkeep.h"

#include "store/budget.h"
#include "store/rating.h"
#include "store/rebuild.h"
#include "store/state_file.h"
#include "store/writing.h"
#include "util/log.h"
#include "util/text.h"

namespace statecache::store {
namespace {

constexpr std::chrono::milliseconds kRoundInterval{500};
constexpr uint64_t kRoundsPerUsageSave = 20;
constexpr uint64_t kRoundsPerDemandSave = 600;
constexpr size_t kMaxUnusedManifests = 16;

size_t scope_count(Core& core) {
  const TreeLock lock(core);
  return core.tree.scopes().size();
}

template <class Step>
void in_steps(Core& core, const Step& step) {
  for (bool more = true; more;) {
    const TreeLock lock(core);
    more = step();
  }
}

}  // namespace

Upkeep::~Upkeep() {
  {
    const TreeLock lock(core_);
    core_.stopping = true;
  }
  core_.changed.notify_all();
  for (std::thread& thread : threads_) {
    thread.join();
  }
  if (opened_) {
    if (const Status flushed = flush(); !flushed) {
      log::error("the last puts may not have reached the disk: {}", flushed.error().message);
    }
  }
}

Status Upkeep::open(bool background) {
  SC_TRY(core_.manifests.load());
  SC_ASSIGN(Clears clears, load_state<Clears>(core_.dir.path_of(kClearsFile)));
  SC_ASSIGN(const auto removals, load_state<std::vector<Removal>>(core_.dir.path_of(kHistoryFile)));
  SC_ASSIGN(auto lessons, load_state<eviction::PolicyState>(core_.dir.path_of(kDemandFile)));
  saved_demand_tick_ = lessons.now;
  {
    const TreeLock lock(core_);
    core_.clears = std::move(clears);
    fit_history(core_);
    core_.tree.demand().restore(std::move(lessons));
    for (const Removal& removal : removals) {
      core_.tree.history().add(removal);
    }
  }
  SC_TRY(loader_.open());
  opened_ = true;
  // A small store is loaded in the blink of an eye, and its first answers are then complete.
  // RocksDB's own estimate of its keys won't do: it is near zero for tables that it hasn't read yet.
  constexpr uint64_t kMaxBytesLoadedAtOnce = 1 << 20;
  if (!background || core_.dir.measure_overhead_bytes() <= kMaxBytesLoadedAtOnce) {
    SC_TRY(finish_loading());
  }
  if (background) {
    repeat([] { return kRoundInterval; }, [this] { run_round(); });
    repeat([this] { return core_.settings.sync_interval; }, [this] { (void)syncer_.sync(false); });
  }
  return {};
}

void Upkeep::repeat(const std::function<std::chrono::milliseconds()>& interval,
                    const std::function<void()>& work) {
  threads_.emplace_back([this, interval, work] {
    while (!core_.stopping) {
      const auto started = std::chrono::steady_clock::now();
      work();
      std::unique_lock lock(core_.mutex);
      while (!core_.stopping &&
             core_.changed.wait_until(lock, started + interval()) == std::cv_status::no_timeout) {
      }
    }
  });
}

Status Upkeep::finish_loading() {
  SC_TRY(loader_.finish());
  SC_TRY(pins_.load());
  measure_overhead();
  in_steps(core_,
           [&] { return expire(core_, kEntriesPerStep) || evict_to_capacity(core_, kEntriesPerStep); });
  loaded_ = true;
  {
    const TreeLock lock(core_);
    core_.loading = false;
    if (core_.tree.pinned_bytes() > max_pinned_bytes(core_.settings)) {
      log::warning("pins hold {}, more than max_pinned_share allows; they are kept",
                   util::format_bytes(core_.tree.pinned_bytes()));
    }
  }
  core_.changed.notify_all();
  return {};
}

void Upkeep::run_round() {
  const std::lock_guard round_lock(round_mutex_);
  {
    const TreeLock lock(core_);
    leases_.release_expired();
  }
  repair_index();
  if (!loaded_) {
    if (const Status loaded = finish_loading(); !loaded && !core_.stopping) {
      log::error("can't load the store yet: {}", loaded.error().message);
    }
    return;
  }
  (void)pins_.sweep();  // it tries again in the next round
  // A few are kept, so that a miss under one can still say that its state was evicted or expired.
  if (core_.manifests.size() > scope_count(core_) + kMaxUnusedManifests) {
    remove_unused_manifests(core_);
  }
  measure_overhead();
  in_steps(core_, [&] { return expire(core_, kEntriesPerStep); });
  enforce_capacity();
  if (++rounds_ % kRoundsPerUsageSave == 0) {
    save_usage();
  }
  if (rounds_ % kRoundsPerDemandSave == 0) {
    const std::lock_guard flush_lock(flush_mutex_);
    (void)save_demand();  // it tries again next time
  }
  scrubber_.run();
}

void Upkeep::enforce_capacity() {
  in_steps(core_, [&] { return !core_.loading && evict_to_capacity(core_, kEntriesPerStep); });
}

void Upkeep::repair_index() {
  Database& database = core_.index.database();
  if (!database.writable() && !database.corrupt()) {
    if (const Status opened = core_.index.reopen(); !opened) {
      note_write_failure(core_, opened.error());
    }
  }
  if (loaded_ && (database.corrupt() || rebuilding_)) {
    rebuilding_ = !rebuild_index(core_, syncer_, "the index is corrupt", false);
  }
  {
    const TreeLock lock(core_);
    if (core_.write_failure.empty()) {
      return;
    }
  }
  if (core_.dir.create_layout() && database.writable() && syncer_.sync(true)) {
    log::info("the disk takes writes again");
    const TreeLock lock(core_);
    core_.write_failure.clear();
  }
}

// Removed entries take room in the index until it is compacted, which matters once the capacity is small.
void Upkeep::measure_overhead() {
  uint64_t bytes = core_.dir.measure_overhead_bytes();
  const auto disk = core_.dir.space();
  uint64_t files = 0;
  bool is_bloated = false;
  {
    const TreeLock lock(core_);
    core_.disk = disk ? *disk : core_.disk;
    core_.overhead_bytes = with_compaction_room(bytes, core_.settings);
    const Totals& totals = core_.tree.totals();
    files = totals.files();
    const uint64_t needed_bytes = files * kEntryRecordBytes + totals.tokens * sizeof(uint32_t);
    is_bloated =
        bytes > core_.settings.capacity_bytes / 8 && bytes > 2 * needed_bytes + kMinCapacityBytes / 2;
  }
  // Directories never shrink, so compacting again helps only after a change.
  if (is_bloated && (bytes > last_compaction_.overhead_bytes * 3 / 2 || files < last_compaction_.files / 2)) {
    core_.index.database().compact();
    bytes = core_.dir.measure_overhead_bytes();
    last_compaction_ = {bytes, files};
    const TreeLock lock(core_);
    core_.overhead_bytes = with_compaction_room(bytes, core_.settings);
  }
}

void Upkeep::save_usage() {
  in_steps(core_, [&] { return core_.tree.save_usage(kEntriesPerStep); });
}

Status Upkeep::save_demand() {
  eviction::PolicyState lessons;
  {
    const TreeLock lock(core_);
    if (core_.tree.demand().now() == saved_demand_tick_) {
      return {};
    }
    if (!core_.loading) {
      fit_history(core_);
    }
    lessons = core_.tree.demand().state();
  }
  SC_TRY(save_state(core_.dir.path_of(kDemandFile), lessons));
  saved_demand_tick_ = lessons.now;
  return {};
}

Status Upkeep::flush() {
  const std::lock_guard flush_lock(flush_mutex_);
  save_usage();
  SC_TRY(syncer_.sync(true));
  SC_TRY(save_demand());
  std::vector<Removal> removals;
  {
    const TreeLock lock(core_);
    removals = core_.tree.history().oldest_first();
  }
  const std::string path = core_.dir.path_of(kHistoryFile);
  return removals.empty() ? remove_file(path) : save_state(path, removals);
}

}  // namespace statecache::store
