// Brings what the bucket has of a lookup into the store, on threads of its own. Thread-safe.
#pragma once

#include "remote/bucket/download.h"
#include "remote/fetch_queue.h"
#include "remote/results.h"

namespace statecache::remote {

class Fetcher {
 public:
  // It borrows both.
  Fetcher(SharedObjects& shared, store::Importer& store)
      : shared_(shared), store_(store), downloads_(shared) {}

  // As in Tier.
  std::shared_ptr<Wait> fetch(const std::string& namespace_name,
                              const std::shared_ptr<const store::LookupRequest>& request,
                              std::chrono::milliseconds timeout);
  std::shared_ptr<Wait> fetch_blocks(const std::string& namespace_name,
                                     const store::BlockLookupRequest& request,
                                     std::chrono::milliseconds timeout);
  void count_late_lookup() { ++late_lookups_; }

  // Fills in the fields about fetches.
  void report(Stats& stats) const;

 private:
  std::shared_ptr<Wait> start(FetchQueue::Work work, uint64_t bytes, std::chrono::milliseconds timeout);
  // Each calls `searched` whenever it knows what to download.
  Status download_prefix(const std::string& namespace_name, const store::LookupRequest& request,
                         const std::function<void()>& searched);
  Status download_blocks(const store::ModelNamespace& scope, std::span<const std::string> keys,
                         const std::function<void()>& searched);

  SharedObjects& shared_;
  store::Importer& store_;
  Downloads downloads_;
  std::atomic<uint64_t> lookups_ = 0;
  std::atomic<uint64_t> late_lookups_ = 0;
  FetchQueue queue_;  // last, so that its threads end first
};

}  // namespace statecache::remote
