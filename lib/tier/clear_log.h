// Keeps the store in step with the clears in the bucket. Thread-safe.
//
// A scope's objects lie in a folder named after its last clear. A daemon learns that name only by clearing
// its own copy, so whatever it still had queued goes to a folder that nobody reads any more.
#pragma once

#include <mutex>

#include "s3/bucket.h"
#include "store/control.h"
#include "tier/clear_rules.h"
#include "tier/names.h"

namespace statecache::tier {

class ClearLog {
 public:
  using Clock = std::chrono::steady_clock;

  // It borrows the bucket and the store. What it knows is out of date after `max_age`.
  ClearLog(s3::Bucket& bucket, store::Store& store, std::string path, Clock::duration max_age);

  // Reads its own file, and sends no request.
  Status load();

  // Clears the store, and keeps the scopes from the bucket until a sync has told it.
  Result<store::Removed> clear(const store::ScopeFilter& filter);
  // Sends this daemon's clears, and applies the others'.
  Status sync();
  Status sync_if_out_of_date();
  // The clears that were sent since the last call.
  std::vector<store::ScopeFilter> take_sent();

  // Fails with Busy while a clear of the scope is under way.
  Result<Folder> folder_of(const store::ScopeKey& scope) const;
  ClearRules rules() const;
  size_t pending() const;
  // Why the last sync failed; empty if it didn't.
  std::string failure() const;

 private:
  struct State {
    std::string bucket;     // the rest is about this one
    int64_t joined_us = 0;  // until the first sync. Earlier clears weren't meant for this store.
    ClearRules applied;
    std::vector<store::ScopeFilter> pending;

    template <class Archive>
    void serialize(Archive& archive) {
      archive(bucket, joined_us, applied, pending);
    }
  };

  Status sync_and_note();
  Status sync_once();
  // Gives the bucket's rules as they are afterwards, and in `earlier` as they were without the pending ones.
  Result<ClearRules> exchange_rules(const State& state, ClearRules& earlier);
  Result<store::Removed> clear_store(const store::ScopeFilter& filter);
  Status save(const State& state) const;
  State state() const;

  s3::Bucket& bucket_;
  store::Control control_;
  const std::string path_;
  const Clock::duration max_age_;

  std::mutex sync_mutex_;     // held through a sync, and so through requests
  std::mutex change_mutex_;   // held through a change of the store and the file; taken after sync_mutex_
  mutable std::mutex mutex_;  // guards those below
  State state_;
  std::vector<store::ScopeFilter> clearing_;
  std::vector<store::ScopeFilter> sent_;
  uint64_t clears_ = 0;  // by clear()
  std::optional<Clock::time_point> synced_at_;
  std::string failure_;
};

}  // namespace statecache::tier
