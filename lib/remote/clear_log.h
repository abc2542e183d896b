// Keeps the store in step with the clears and evictions in the bucket. Thread-safe.
//
// A scope's objects lie in a folder named after its last clear. A daemon learns that name only by clearing
// its own copy, so whatever it still had queued goes to a folder that nobody reads any more.
// evictions.h says how the same holds for an eviction.
#pragma once

#include <mutex>

#include "remote/clear_rules.h"
#include "remote/names.h"
#include "remote/s3/bucket.h"
#include "store/control.h"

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

  // It borrows the bucket and the store. What it knows is out of date after `max_age`.
  ClearLog(s3::Bucket& bucket, store::Store& store, std::string path, Clock::duration max_age);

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
  // For the holder of mutex_.
  void adopt(State state);
  Status save(const State& state) const;
  State state() const;

  s3::Bucket& bucket_;
  store::Control control_;
  const std::string path_;
  const Clock::duration max_age_;

  std::mutex sync_mutex_;     // held through a sync, and so through requests
  std::mutex change_mutex_;   // held through a change of the store and the file; taken after sync_mutex_
  std::mutex place_mutex_;    // held while a fetch adds to the store; taken after change_mutex_
  mutable std::mutex mutex_;  // guards those below
  State state_;
  int64_t generation_ = 0;                      // state_'s
  std::shared_ptr<const Evictions> evictions_;  // state_'s, for views to share
  std::vector<store::ModelFilter> clearing_;
  Evictions evicting_;
  uint64_t evictions_applied_ = 0;  // calls of evict_store()
  std::vector<store::ModelFilter> sent_;
  Evictions sent_evictions_;
  uint64_t clears_ = 0;  // by clear() and evict()
  std::optional<Clock::time_point> synced_at_;
  std::string failure_;
};

}  // namespace statecache::remote
