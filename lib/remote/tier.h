// The shared tier: a bucket behind the store, in which daemons meet. docs/fleet.md describes it. Thread-safe.
#pragma once

#include "remote/results.h"
#include "remote/s3/location.h"
#include "remote/wait.h"
#include "store/index/clears.h"
#include "store/store.h"

namespace statecache::remote {

struct Settings {
  s3::Settings bucket;  // without a URL there is no tier
  std::chrono::milliseconds poll_interval{10'000};
  std::chrono::milliseconds lookup_timeout{1000};
  uint64_t min_tokens = 64;
};

// Whether the bucket's address and the credentials can be found. It sends no request.
Status check_settings(const Settings& settings);

class Tier {
 public:
  // It borrows the store. If that holds state, it waits a moment for the clears that it may have missed. It
  // needs neither the bucket nor credentials yet.
  static Result<std::unique_ptr<Tier>> open(const Settings& settings, store::Store& store);
  ~Tier();

  // These return at once. A fetch goes on after `timeout`, and gives null if it isn't worth waiting for.
  void upload(const store::PrefixRef& prefix);
  // With a time to live, a hit keeps the bucket's copy from expiring.
  void note_hit(const store::PrefixRef& prefix, std::chrono::milliseconds time_to_live);
  std::shared_ptr<Wait> fetch(const std::string& namespace_name,
                              const std::shared_ptr<const store::LookupRequest>& request,
                              std::chrono::milliseconds timeout);
  std::shared_ptr<Wait> fetch_blocks(const std::string& namespace_name,
                                     const store::BlockLookupRequest& request,
                                     std::chrono::milliseconds timeout);
  // For a lookup that was answered before its fetch had ended.
  void count_late_lookup();

  // As in store::Remover, for the whole fleet. One that doesn't reach the bucket is kept, and sent later.
  Result<Cleared> clear(const store::ModelFilter& filter);
  Result<Cleared> evict(const Digest& prefix);
  Result<Cleared> evict_writer(const std::string& writer);
  Result<Swept> collect_garbage(uint64_t max_bytes);

  Stats stats() const;
  // Makes every request give up, now and later.
  void interrupt();

 private:
  struct Wiring;
  explicit Tier(std::unique_ptr<Wiring> wiring);

  std::unique_ptr<Wiring> wiring_;
};

}  // namespace statecache::remote
