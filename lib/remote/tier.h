// The shared tier: other daemons (docs/peers.md), a bucket (docs/fleet.md), or both. Thread-safe.
#pragma once

#include "remote/peers/settings.h"
#include "remote/results.h"
#include "remote/s3/location.h"
#include "remote/wait.h"
#include "store/index/clears.h"
#include "store/store.h"

namespace statecache::remote {

class Exports;

struct Settings {
  s3::Settings bucket;
  std::chrono::milliseconds poll_interval{10'000};
  std::chrono::milliseconds lookup_timeout{1000};  // this and the next are for the bucket
  uint64_t min_tokens = 64;
  peers::Settings peers;

  bool has_bucket() const { return !bucket.url.empty(); }
  bool is_on() const { return has_bucket() || peers.is_on(); }
};

// Whether the bucket's address, the fleet's secret and the like can be found. It sends no request.
Status check_settings(const Settings& settings);
// The same for the bucket's credentials, which a daemon can start without.
Status check_credentials(const Settings& settings);

// The shortest local hit for which a lookup asks nobody.
uint64_t enough_tokens(const store::LookupRequest& request, const Settings& settings);

struct Fetch {
  std::shared_ptr<Wait> wait;           // null if there is nothing worth waiting for
  std::chrono::milliseconds timeout{};  // the fetch goes on after that
};

class Tier {
 public:
  // It borrows the store. It waits a moment for the clears that it may have missed, and needs neither the
  // bucket, credentials nor the directory yet.
  static Result<std::unique_ptr<Tier>> open(const Settings& settings, store::Store& store);
  ~Tier();

  // Offers the store to the peers, given the daemon's numeric TCP address or none. Call it before any fetch.
  Status announce(const std::string& listen);
  bool has_bucket() const;
  // Null without a directory.
  Exports* exports();

  // These return at once. The settings are the current ones.
  // `reused_tokens` is what a prompt's put found stored already. `time_to_live` is the namespace's.
  void note_put(std::span<const store::PrefixRef> prefixes, uint64_t reused_tokens,
                std::chrono::milliseconds time_to_live);
  // A hit keeps the bucket's copy from `gc`, and from expiring if `time_to_live` isn't zero.
  void note_hits(std::span<const store::PrefixRef> prefixes, std::chrono::milliseconds time_to_live);
  // Each asks the peers, and then the bucket for what is still missing.
  Fetch fetch(const std::string& namespace_name, const std::shared_ptr<const store::LookupRequest>& request,
              uint64_t hit_tokens, const Settings& settings);
  Fetch fetch_blocks(const std::string& namespace_name, const store::BlockLookupRequest& request,
                     const Settings& settings);
  // For a lookup that was answered before its fetch had ended.
  void count_late_lookup(const Wait& wait);

  // As in store::Remover, for the whole fleet. One that can't be sent now is kept, and sent later.
  Result<Cleared> clear(const store::ModelFilter& filter);
  Result<Cleared> evict(const Digest& prefix);
  Result<Cleared> evict_writer(const std::string& writer);
  Result<Cleared> evict_salt(std::span<const uint64_t> marks);
  // It needs a bucket.
  Result<Swept> collect_garbage(uint64_t max_bytes);

  // Nothing without a bucket, or without a directory.
  std::optional<Stats> bucket_stats() const;
  std::optional<PeerStats> peer_stats() const;
  // Makes every request give up, now and later.
  void interrupt();

 private:
  struct Wiring;
  explicit Tier(std::unique_ptr<Wiring> wiring);

  std::unique_ptr<Wiring> wiring_;
};

}  // namespace statecache::remote
