#include "remote/tier.h"

#include "remote/bucket/fetcher.h"
#include "remote/bucket/sweep.h"
#include "remote/bucket/use_recorder.h"
#include "remote/exports.h"
#include "remote/fleet_remover.h"
#include "remote/parallel.h"
#include "remote/puller.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

using std::chrono::milliseconds;
using Clock = std::chrono::steady_clock;

constexpr int kMissedPolls = 3;  // then a fetch or an upload reads the clears first, and peers aren't asked
constexpr std::chrono::seconds kDirectoryPollInterval{1};
constexpr int kPollsPerUseLog = 6;
constexpr std::chrono::seconds kMaxFirstPollWait{2};

// Neither the secret nor the URL names it, so that its clears outlast a change of either.
constexpr std::string_view kFleetWithoutBucket = "directory";

// Runs a poll each interval, on a thread of its own. The breakers and the syncs say what fails.
class Poller {
 public:
  void start(milliseconds interval, std::function<Status()> poll) {
    thread_.repeat([interval] { return interval; },
                   [this, poll = std::move(poll)] {
                     (void)without_exceptions(poll);
                     polled_.signal();
                   });
  }
  void wait_for_first_poll(Clock::time_point deadline) { polled_.wait_until(deadline); }

 private:
  util::Event polled_;
  util::WorkerThread thread_;  // last, so that it ends first
};

// In these structs each part gets only those that it uses, which come before it. So they end in a safe order.
struct BucketSide {
  BucketSide(const Settings& settings, s3::Location location, store::Store& store, ClearLog& clears)
      : bucket(std::move(location), settings.bucket, settings.poll_interval),
        sync(board_in(bucket), clears, ClearSync::Role::Primary, kMissedPolls * settings.poll_interval),
        shared(bucket, clears, sync, store.exporter()),
        uploader(shared, store.exporter()),
        uses(shared, store.exporter()),
        fetcher(shared, store.importer()) {}

  s3::Bucket bucket;
  ClearSync sync;
  SharedObjects shared;
  Uploader uploader;
  UseRecorder uses;
  Fetcher fetcher;
};

struct PeerSide {
  PeerSide(const Settings& all, peers::FleetKey key, store::Store& store, ClearLog& clears)
      : settings(all.peers),
        directory(settings, std::move(key)),
        sync(board_in(directory, settings.directory.to_string()), clears,
             all.has_bucket() ? ClearSync::Role::Mirror : ClearSync::Role::Primary,
             (kMissedPolls + 2) * kDirectoryPollInterval),
        holders(settings, directory),
        announcer(directory, store.holdings()),
        exports(directory.key(), clears, store.hit_exporter(), announcer),
        puller(directory, sync, holders, announcer, clears, store.importer()) {}

  const peers::Settings settings;
  std::string address;  // set once, before the daemon serves
  peers::Directory directory;
  ClearSync sync;
  peers::Holders holders;
  peers::Announcer announcer;
  Exports exports;
  Puller puller;
};

std::string fleet_of(const peers::FleetKey& key) {
  return key.name("fleet", {}, 4);
}

uint64_t enough_tokens(const store::LookupRequest& request, uint64_t min_gain) {
  uint64_t wanted = std::min(request.max_tokens, request.prompt.length());
  wanted -= wanted % std::max(request.align, 1U);
  return wanted == 0 ? 0 : wanted - std::min(wanted, min_gain) + 1;
}

// Lets a lookup that has waited for the peers go on to wait for the bucket's fetch, if there is one.
void hand_over(const std::shared_ptr<Wait>& wait, const std::shared_ptr<Wait>& fetch) {
  if (fetch == nullptr) {
    wait->end();
    return;
  }
  wait->is_for_peers = false;
  fetch->pass_on(wait);
}

Fetch fetch_from_peers(const Settings& settings) {
  Fetch fetch{std::make_shared<Wait>(),
              std::max(settings.peers.lookup_timeout,
                       settings.has_bucket() ? settings.lookup_timeout : milliseconds(0))};
  fetch.wait->is_for_peers = true;
  return fetch;
}

}  // namespace

struct Tier::Wiring {
  Wiring(const Settings& settings, store::Store& store, std::optional<s3::Location> location,
         std::optional<peers::FleetKey> key)
      : importer(store.importer()),
        // Without a bucket, nobody can tell what the blocks before an evicted one serve elsewhere.
        clears(location ? location->url() : std::string(kFleetWithoutBucket), store.remover(),
               store.tier_file(), location ? store::NodesAbove::Stay : store::NodesAbove::Go),
        bucket(location ? std::make_unique<BucketSide>(settings, *std::move(location), store, clears)
                        : nullptr),
        peers(key ? std::make_unique<PeerSide>(settings, *std::move(key), store, clears) : nullptr),
        remover(clears, bucket ? bucket->sync : peers->sync, store.remover(),
                bucket ? &bucket->shared : nullptr, bucket ? &bucket->uploader : nullptr,
                peers ? &peers->directory : nullptr) {}

  bool uploads() const { return bucket && !bucket->bucket.is_read_only(); }
  Status check_writable() const { return bucket ? bucket->bucket.check_writable() : Status(); }

  store::Importer& importer;
  ClearLog clears;
  const std::unique_ptr<BucketSide> bucket;  // either may be null
  const std::unique_ptr<PeerSide> peers;
  FleetRemover remover;
  Poller bucket_poller;
  Poller directory_poller;
};

Status check_settings(const Settings& settings) {
  if (settings.has_bucket()) {
    SC_TRY(s3::find_location(settings.bucket));
  }
  return settings.peers.is_on() ? peers::check_settings(settings.peers) : Status();
}

Status check_credentials(const Settings& settings) {
  if (!settings.has_bucket()) {
    return {};
  }
  SC_ASSIGN(const s3::Location location, s3::find_location(settings.bucket));
  return s3::check_credential_source(settings.bucket, location.region);
}

uint64_t enough_tokens(const store::LookupRequest& request, const Settings& settings) {
  return std::max(settings.has_bucket() ? enough_tokens(request, settings.min_tokens) : 0,
                  settings.peers.is_on() ? enough_tokens(request, settings.peers.min_tokens) : 0);
}

Result<std::unique_ptr<Tier>> Tier::open(const Settings& settings, store::Store& store) {
  std::optional<s3::Location> location;
  std::optional<peers::FleetKey> key;
  if (settings.has_bucket()) {
    SC_ASSIGN(location, s3::find_location(settings.bucket));
  }
  if (settings.peers.is_on()) {
    SC_ASSIGN(key, peers::FleetKey::read(settings.peers.secret_file));
  }
  std::unique_ptr<Tier> tier(
      new Tier(std::make_unique<Wiring>(settings, store, std::move(location), std::move(key))));
  Wiring& wiring = *tier->wiring_;
  SC_TRY(wiring.clears.load());
  if (wiring.uploads()) {
    SC_TRY(wiring.bucket->uploader.start(store.path_of(store::kUploadsFile)));
    wiring.bucket->uses.start(kPollsPerUseLog * settings.poll_interval);
  }
  const Clock::time_point deadline = Clock::now() + kMaxFirstPollWait;
  if (wiring.bucket) {
    wiring.bucket_poller.start(settings.poll_interval, [&wiring] { return wiring.remover.poll(); });
  }
  if (wiring.peers) {
    wiring.directory_poller.start(kDirectoryPollInterval, [&wiring] {
      wiring.peers->holders.expire();
      wiring.peers->exports.expire();
      return wiring.bucket ? wiring.peers->sync.sync() : wiring.remover.poll();
    });
    wiring.directory_poller.wait_for_first_poll(deadline);
  }
  if (wiring.bucket && store.stats().held.files() > 0) {
    wiring.bucket_poller.wait_for_first_poll(deadline);
  }
  return tier;
}

Tier::Tier(std::unique_ptr<Wiring> wiring) : wiring_(std::move(wiring)) {}

Tier::~Tier() {
  interrupt();
}

Status Tier::announce(const std::string& listen) {
  PeerSide* side = wiring_->peers.get();
  if (side == nullptr || listen.empty()) {
    return {};
  }
  SC_ASSIGN(side->address, peers::own_address(side->settings, listen));
  side->puller.set_own_address(side->address);
  side->announcer.start(side->address);
  return {};
}

bool Tier::has_bucket() const {
  return wiring_->bucket != nullptr;
}

Exports* Tier::exports() {
  return wiring_->peers ? &wiring_->peers->exports : nullptr;
}

void Tier::interrupt() {
  if (wiring_->peers) {
    wiring_->peers->puller.stop();
  }
  if (wiring_->bucket) {
    wiring_->bucket->uploader.stop();
    wiring_->bucket->bucket.stop();
  }
}

void Tier::note_put(std::span<const store::PrefixRef> prefixes, uint64_t reused_tokens,
                    milliseconds time_to_live) {
  if (wiring_->peers) {
    wiring_->peers->announcer.note_change();
  }
  if (wiring_->uploads()) {
    wiring_->bucket->uses.note(prefixes);
    wiring_->bucket->uploader.upload(prefixes, reused_tokens, time_to_live);
  }
}

void Tier::note_hits(std::span<const store::PrefixRef> prefixes, milliseconds time_to_live) {
  if (!wiring_->uploads()) {
    return;
  }
  wiring_->bucket->uses.note(prefixes);
  if (time_to_live.count() > 0) {
    for (const store::PrefixRef& prefix : prefixes) {
      wiring_->bucket->uploader.renew(prefix, time_to_live);
    }
  }
}

Fetch Tier::fetch(const std::string& namespace_name,
                  const std::shared_ptr<const store::LookupRequest>& request, uint64_t hit_tokens,
                  const Settings& settings) {
  const auto ask_bucket = [side = wiring_->bucket.get(), namespace_name, request,
                           timeout = settings.lookup_timeout,
                           enough = enough_tokens(*request, settings.min_tokens)](uint64_t tokens) {
    return side != nullptr && tokens < enough ? side->fetcher.fetch(namespace_name, request, timeout)
                                              : nullptr;
  };
  if (const uint64_t enough = enough_tokens(*request, settings.peers.min_tokens);
      wiring_->peers && hit_tokens < enough) {
    Fetch fetch = fetch_from_peers(settings);
    const auto then = [wait = fetch.wait, ask_bucket](uint64_t tokens) {
      hand_over(wait, ask_bucket(tokens));
    };
    if (wiring_->peers->puller.pull(namespace_name, request, hit_tokens, enough,
                                    settings.peers.lookup_timeout, then)) {
      return fetch;
    }
  }
  return {ask_bucket(hit_tokens), settings.lookup_timeout};
}

Fetch Tier::fetch_blocks(const std::string& namespace_name, const store::BlockLookupRequest& request,
                         const Settings& settings) {
  const store::ModelNamespace scope{namespace_name, request.manifest};
  std::vector<std::string> absent = wiring_->importer.absent_blocks(scope, request.keys);
  if (absent.empty()) {
    return {};
  }
  const auto ask_bucket = [side = wiring_->bucket.get(), namespace_name, request,
                           timeout = settings.lookup_timeout] {
    return side != nullptr ? side->fetcher.fetch_blocks(namespace_name, request, timeout) : nullptr;
  };
  if (wiring_->peers) {
    Fetch fetch = fetch_from_peers(settings);
    const auto then = [wait = fetch.wait, ask_bucket] { hand_over(wait, ask_bucket()); };
    if (wiring_->peers->puller.pull_blocks(scope, std::move(absent), settings.peers.lookup_timeout, then)) {
      return fetch;
    }
  }
  return {ask_bucket(), settings.lookup_timeout};
}

void Tier::count_late_lookup(const Wait& wait) {
  if (wait.is_for_peers) {
    wiring_->peers->puller.count_late_lookup();
  } else {
    wiring_->bucket->fetcher.count_late_lookup();
  }
}

Result<Cleared> Tier::clear(const store::ModelFilter& filter) {
  SC_TRY(wiring_->check_writable());
  return wiring_->remover.clear(filter);
}

Result<Cleared> Tier::evict(const Digest& prefix) {
  SC_TRY(wiring_->check_writable());
  return wiring_->remover.evict(prefix);
}

Result<Cleared> Tier::evict_writer(const std::string& writer) {
  SC_TRY(wiring_->check_writable());
  return wiring_->remover.evict_writer(writer);
}

Result<Cleared> Tier::evict_salt(std::span<const uint64_t> marks) {
  SC_TRY(wiring_->check_writable());
  return wiring_->remover.evict_salt(marks);
}

Result<Swept> Tier::collect_garbage(uint64_t max_bytes) {
  SC_TRY(wiring_->check_writable());
  Swept swept;
  SC_TRY(wiring_->bucket->sync.sync());
  (void)wiring_->bucket->uses.flush();  // a bucket that is too full to take it must still be bounded
  SC_TRY(remote::collect_garbage(wiring_->bucket->shared, max_bytes, swept));
  return swept;
}

std::optional<Stats> Tier::bucket_stats() const {
  const BucketSide* side = wiring_->bucket.get();
  if (side == nullptr) {
    return std::nullopt;
  }
  const s3::Bucket& bucket = side->bucket;
  const s3::Counters& counted = bucket.counters();
  const Status has_credentials = bucket.check_credentials();
  std::string failure = has_credentials ? side->sync.failure() : has_credentials.error().message;
  failure = failure.empty() ? bucket.read_failure() : failure;
  failure = failure.empty() ? bucket.write_failure() : failure;
  Stats stats{.url = bucket.location().url(),
              .endpoint = bucket.location().endpoint,
              .failure = failure,
              .access = bucket.access(),
              .pending_clears = wiring_->clears.pending(),
              .requests = counted.requests,
              .failed_requests = counted.failed_requests,
              .skipped_requests = counted.skipped_requests,
              .received_bytes = counted.received_bytes,
              .sent_bytes = counted.sent_bytes};
  side->uploader.report(stats);
  side->fetcher.report(stats);
  return stats;
}

std::optional<PeerStats> Tier::peer_stats() const {
  const PeerSide* side = wiring_->peers.get();
  if (side == nullptr) {
    return std::nullopt;
  }
  const peers::Valkey::Counters& counted = side->directory.counters();
  const std::string failure = side->sync.failure();
  PeerStats stats{.url = side->settings.directory.to_string(),
                  .fleet = fleet_of(side->directory.key()),
                  .address = side->address,
                  .failure = failure.empty() ? side->announcer.failure() : failure,
                  .pull_failure = side->holders.failure(),
                  .is_announcing = !side->address.empty() && side->announcer.is_behind(),
                  .pending_clears = wiring_->clears.pending(),
                  .directory_commands = counted.commands,
                  .directory_sent_bytes = counted.sent_bytes,
                  .directory_received_bytes = counted.received_bytes};
  side->puller.report(stats);
  side->exports.report(stats);
  return stats;
}

}  // namespace statecache::remote
