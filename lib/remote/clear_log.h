// Keeps the store in step with the clears and evictions in the bucket. Thread-safe.
//
// A scope's objects lie in a folder named after its last clear. A daemon learns that name only by clearing
// its own copy, so whatever it still had queued goes to a folder that nobody reads any more.
// evictions.h says how the same holds for an eviction.
//
// Syncs run on one thread of its own, and changes of the store and the state file on another. So neither
// needs a lock while it waits, and a slow bucket doesn't delay a clear.
#pragma once

#include "remote/clear_rules.h"
#include "remote/names.h"
#include "remote/s3/bucket.h"
#include "store/admin/remover.h"
#include "store/disk/tier_file.h"
#include "util/worker_thread.h"

namespace statecache::remote {

// What a fetch or an upload knows of one scope when it begins.
struct View {
  store::ModelNamespace scope;
  Folder folder;
  int64_t generation = 0;  // of the last clear or eviction, in any scope
  std::shared_ptr<const Evictions> evictions;
  uint64_t evictions_applied = 0;
};

class ClearLog {
 public:
  using Clock = std::chrono::steady_clock;

  // It borrows them all. What it knows is out of date after `max_age`.
  ClearLog(s3::Bucket& bucket, store::Remover& store, store::TierFile& file, Clock::duration max_age);

  // Reads its own file, and sends no request.
  Status load();

  // Clears the store, and keeps the scopes from the bucket until a sync has told it.
  Result<store::Removed> clear(const store::ModelFilter& filter);
  // The same for evictions, whose generations don't matter.
  Result<store::Removed> evict(const Evictions& evictions);
  // Sends this daemon's clears, and applies the others' even if the sending fails.
  Status sync();
  // Succeeds if the others' have been applied lately.
  Status sync_if_out_of_date();
  // Each gives what was sent since its last call.
  std::vector<store::ModelFilter> take_sent();
  Evictions take_sent_evictions();

  // Fails with Busy while a clear or an eviction is under way in the scope.
  Result<View> view_of(const store::ModelNamespace& scope) const;
  // Lets `place` add to the store, unless an eviction has begun since the view. None begins meanwhile.
  Status unless_evicted_since(const View& view, const std::function<Status()>& place);
  int64_t generation() const;
  ClearRules rules() const;
  size_t pending() const;
  // Why the last sync failed; empty if it didn't.
  std::string failure() const;

 private:
  struct State {
    std::string bucket;     // the rest is about this one
    int64_t joined_us = 0;  // until the first sync. Earlier clears spare what was stored after them.
    ClearRules applied;
    std::vector<store::ModelFilter> pending;
    Evictions pending_evictions;

    template <class Archive>
    void serialize(Archive& archive) {
      archive(bucket, joined_us, applied, pending);
    }
    bool has_evictions() const { return applied.has_evictions() || !pending_evictions.empty(); }
    template <class Archive>
    void serialize_evictions(Archive& archive) {
      archive(applied.evictions, pending_evictions);
    }
  };

  Status sync_and_note();
  // Each fails unless the bucket's rules could be read. `sent` says whether it has this daemon's too.
  Status sync_once(Status& sent);
  // Gives the bucket's rules as they are afterwards, and in `earlier` as they were without the pending ones.
  Result<ClearRules> exchange_rules(const State& state, ClearRules& earlier, Status& sent);
  Result<store::Removed> clear_store(const store::ModelFilter& filter);
  Result<store::Removed> evict_store(const Evictions& evictions, int64_t joined_us);
  Status apply(const ClearRules& rules, const State& state);
  Status apply_and_save(const ClearRules& earlier, const ClearRules& rules, const State& before,
                        uint64_t clears_before, bool is_sent);
  Result<store::Removed> clear_now(const store::ModelFilter& filter);
  Result<store::Removed> evict_now(const Evictions& evictions);
  void adopt(State state) SC_REQUIRES(mutex_);
  Status save(const State& state) const;
  State state() const;

  s3::Bucket& bucket_;
  store::Remover& store_;
  store::TierFile& file_;
  const Clock::duration max_age_;

  mutable util::Mutex mutex_;
  util::CondVar placed_;
  State state_ SC_GUARDED_BY(mutex_);
  int64_t generation_ SC_GUARDED_BY(mutex_) = 0;                      // state_'s
  std::shared_ptr<const Evictions> evictions_ SC_GUARDED_BY(mutex_);  // state_'s, for views to share
  std::vector<store::ModelFilter> clearing_ SC_GUARDED_BY(mutex_);
  Evictions evicting_ SC_GUARDED_BY(mutex_);
  uint64_t evictions_applied_ SC_GUARDED_BY(mutex_) = 0;  // calls of evict_store()
  // Fetches that are adding to the store, by their view's evictions_applied.
  std::multiset<uint64_t> placing_ SC_GUARDED_BY(mutex_);
  std::vector<store::ModelFilter> sent_ SC_GUARDED_BY(mutex_);
  Evictions sent_evictions_ SC_GUARDED_BY(mutex_);
  uint64_t clears_ SC_GUARDED_BY(mutex_) = 0;  // by clear() and evict()
  std::optional<Clock::time_point> synced_at_ SC_GUARDED_BY(mutex_);
  std::string failure_ SC_GUARDED_BY(mutex_);
  // Last, so that they end first.
  util::WorkerThread change_thread_;
  util::WorkerThread sync_thread_;
};

}  // namespace statecache::remote
