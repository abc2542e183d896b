// Keeps the store in step with the clears and evictions of its fleet. Thread-safe.
//
// A scope's objects lie in a folder named after its last clear. A daemon learns that name only by clearing
// its own copy, so whatever it still had queued goes to a folder that nobody reads any more.
// evictions.h says how the same holds for an eviction.
//
// Changes of the store and of the state file run on a thread of its own. So they need no lock while they
// wait, and a slow bucket doesn't delay them.
#pragma once

#include <set>
#include "remote/clears/clear_rules.h"
#include "remote/names.h"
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
  int64_t clear_generation = 0;  // of the scope's own last clear
  uint64_t salts_checksum = 0;   // of `evictions->salts`, which may be many
};

class ClearLog {
 public:
  // What a sync starts from.
  struct Snapshot {
    ClearRules applied;
    std::vector<store::ModelFilter> pending;
    Evictions pending_evictions;
    bool is_joining = false;  // no sync has ended yet
    uint64_t commands = 0;    // calls of clear() and evict() so far

    bool has_pending() const { return !pending.empty() || !pending_evictions.empty(); }
  };
  // What a board holds after a sync.
  struct Exchanged {
    ClearRules all;
    ClearRules others;  // without those that were pending
  };
  // What its file holds.
  struct State {
    std::string fleet;      // the rest is about this one
    int64_t joined_us = 0;  // until the first sync. Earlier clears spare what was stored after them.
    ClearRules applied;
    std::vector<store::ModelFilter> pending;
    Evictions pending_evictions;

    template <class Archive>
    void serialize(Archive& archive) {
      archive(fleet, joined_us, applied, pending);
    }
    bool has_evictions() const { return applied.has_evictions() || !pending_evictions.empty(); }
    template <class Archive>
    void serialize_evictions(Archive& archive) {
      std::array salts = {applied.evictions.salts, pending_evictions.salts};
      archive(applied.evictions, pending_evictions, util::Trailing{salts});
      if constexpr (Archive::is_loading::value) {
        applied.evictions.salts = std::move(salts[0]);
        pending_evictions.salts = std::move(salts[1]);
      }
    }
  };

  // It borrows the store and the file. `fleet` names the place that orders the fleet's clears.
  ClearLog(std::string fleet, store::Remover& store, store::TierFile& file, store::NodesAbove above_cuts);

  // Reads its own file, and sends no request.
  Status load();

  // Clears the store, and keeps the scopes from being shared until a sync has told the fleet.
  Result<store::Removed> clear(const store::ModelFilter& filter);
  // The same for evictions, whose generations don't matter.
  Result<store::Removed> evict(const Evictions& evictions);
  Snapshot snapshot() const;
  // Ends a sync: applies the others' clears, and notes whether the pending ones of `before` were sent.
  Status apply(const Exchanged& exchanged, const Snapshot& before, bool is_sent);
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

 private:
  Result<store::Removed> clear_store(const store::ModelFilter& filter);
  Result<store::Removed> evict_store(const Evictions& evictions, int64_t joined_us);
  Status apply_to_store(const ClearRules& rules, const State& state);
  Status apply_now(const Exchanged& exchanged, const Snapshot& before, bool is_sent);
  Result<store::Removed> clear_now(const store::ModelFilter& filter);
  Result<store::Removed> evict_now(const Evictions& evictions);
  void adopt(State state) SC_REQUIRES(mutex_);
  Status save(const State& state) const;
  State state() const;

  const std::string fleet_;
  store::Remover& store_;
  store::TierFile& file_;
  const store::NodesAbove above_cuts_;

  mutable util::Mutex mutex_;
  util::CondVar placed_;
  State state_ SC_GUARDED_BY(mutex_);
  int64_t generation_ SC_GUARDED_BY(mutex_) = 0;  // state_'s
  uint64_t salts_checksum_ SC_GUARDED_BY(mutex_) = 0;
  std::shared_ptr<const Evictions> evictions_ SC_GUARDED_BY(mutex_);  // state_'s, for views to share
  std::vector<store::ModelFilter> clearing_ SC_GUARDED_BY(mutex_);
  Evictions evicting_ SC_GUARDED_BY(mutex_);
  uint64_t evictions_applied_ SC_GUARDED_BY(mutex_) = 0;  // calls of evict_store()
  // Fetches that are adding to the store, by their view's evictions_applied.
  std::multiset<uint64_t> placing_ SC_GUARDED_BY(mutex_);
  std::vector<store::ModelFilter> sent_ SC_GUARDED_BY(mutex_);
  Evictions sent_evictions_ SC_GUARDED_BY(mutex_);
  uint64_t commands_ SC_GUARDED_BY(mutex_) = 0;
  util::WorkerThread change_thread_;  // last, so that it ends first
};

}  // namespace statecache::remote
