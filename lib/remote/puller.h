// Finds the peers that have more of a lookup than the store does, and pulls it, on threads of its own.
// Thread-safe.
#pragma once

#include "remote/claims.h"
#include "remote/clears/clear_sync.h"
#include "remote/fetch_queue.h"
#include "remote/peers/announcer.h"
#include "remote/pull.h"
#include "remote/results.h"
#include "store/requests.h"

namespace statecache::remote {

class Puller {
 public:
  // It is called once the pull has ended, on one of these threads, with the length of the store's hit by
  // then.
  using Then = std::function<void(uint64_t hit_tokens)>;

  // It borrows them all. `sync` shows whether the directory works.
  Puller(peers::Directory& directory, const ClearSync& sync, peers::Holders& holders,
         peers::Announcer& announcer, ClearLog& clears, store::Importer& store)
      : directory_(directory), sync_(sync), announcer_(announcer), store_(store), context_{holders, clears} {}

  // Before the first pull. It never asks that address.
  void set_own_address(const std::string& address) { own_id_ = directory_.id_of(address); }
  void stop() { context_.is_stopping = true; }

  // These return at once, and give false if the pull isn't worth waiting for. It ends at `enough_tokens`.
  bool pull(const std::string& namespace_name, const std::shared_ptr<const store::LookupRequest>& request,
            uint64_t hit_tokens, uint64_t enough_tokens, std::chrono::milliseconds timeout, const Then& then);
  bool pull_blocks(const store::ModelNamespace& scope, std::vector<std::string> keys,
                   std::chrono::milliseconds timeout, const std::function<void()>& then);
  void count_late_lookup() { ++late_lookups_; }

  void report(PeerStats& stats) const;

 private:
  class Search;

  bool start(const std::function<Status(Search&)>& work, const std::string& namespace_name, uint64_t bytes,
             std::chrono::milliseconds timeout, const std::function<void()>& then);

  peers::Directory& directory_;
  const ClearSync& sync_;
  peers::Announcer& announcer_;
  store::Importer& store_;
  Pull::Context context_;
  peers::HolderId own_id_;
  Claims claims_;
  std::atomic<FetchQueue::Clock::time_point> paused_until_{};  // after the directory has failed
  std::atomic<uint64_t> lookups_ = 0;
  std::atomic<uint64_t> late_lookups_ = 0;
  std::atomic<uint64_t> pulls_ = 0;
  std::atomic<uint64_t> failed_pulls_ = 0;
  FetchQueue queue_;  // last, so that its threads end first
};

}  // namespace statecache::remote
