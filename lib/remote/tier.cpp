#include "remote/tier.h"

#include "remote/fetcher.h"
#include "remote/fleet_remover.h"
#include "remote/parallel.h"
#include "remote/sweep.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr int kMissedPolls = 3;  // then a fetch or an upload reads the clears first
constexpr std::chrono::seconds kMaxFirstPollWait{2};

// Exchanges clears with the bucket, each poll interval, on a thread of its own.
class Poller {
 public:
  // It borrows the remover.
  Poller(Settings settings, FleetRemover& remover) : settings_(std::move(settings)), remover_(remover) {}

  void start() {
    thread_.repeat([this] { return settings_.poll_interval; },
                   [this] {
                     // The breakers and the clear log say what fails.
                     (void)without_exceptions([this] { return remover_.poll(); });
                     polled_.signal();
                   });
  }
  void wait_for_first_poll() { polled_.wait_until(std::chrono::steady_clock::now() + kMaxFirstPollWait); }

 private:
  const Settings settings_;
  FleetRemover& remover_;
  util::Event polled_;
  util::WorkerThread thread_;  // last, so that it ends first
};

}  // namespace

// Each part gets only those that it uses, which come before it. So they are destroyed in a safe order.
struct Tier::Wiring {
  Wiring(const Settings& settings, store::Store& store, s3::Location location)
      : bucket(std::move(location), settings.bucket, settings.poll_interval),
        clears(bucket, store.remover(), store.tier_file(), kMissedPolls * settings.poll_interval),
        shared(bucket, clears, store.exporter()),
        uploader(shared, store.exporter()),
        fetcher(shared, store.importer()),
        remover(shared, store.remover(), uploader),
        poller(settings, remover) {}

  s3::Bucket bucket;
  ClearLog clears;
  SharedObjects shared;
  Uploader uploader;
  Fetcher fetcher;
  FleetRemover remover;
  Poller poller;
};

Status check_settings(const Settings& settings) {
  if (!settings.bucket.url.empty()) {
    SC_ASSIGN(const s3::Location location, s3::find_location(settings.bucket));
    SC_TRY(s3::check_credential_source(settings.bucket, location.region));
  }
  return {};
}

Result<std::unique_ptr<Tier>> Tier::open(const Settings& settings, store::Store& store) {
  SC_ASSIGN(s3::Location location, s3::find_location(settings.bucket));
  std::unique_ptr<Tier> tier(new Tier(std::make_unique<Wiring>(settings, store, std::move(location))));
  Wiring& wiring = *tier->wiring_;
  SC_TRY(wiring.clears.load());
  if (!wiring.bucket.is_read_only()) {
    SC_TRY(wiring.uploader.start(store.path_of(store::kUploadsFile)));
  }
  wiring.poller.start();
  if (store.stats().held.files() > 0) {
    wiring.poller.wait_for_first_poll();
  }
  return tier;
}

Tier::Tier(std::unique_ptr<Wiring> wiring) : wiring_(std::move(wiring)) {}

Tier::~Tier() {
  interrupt();
}

void Tier::interrupt() {
  wiring_->uploader.stop();
  wiring_->bucket.stop();
}

void Tier::upload(const store::PrefixRef& prefix) {
  if (!wiring_->bucket.is_read_only()) {
    wiring_->uploader.upload(prefix);
  }
}

void Tier::note_hit(const store::PrefixRef& prefix, std::chrono::milliseconds time_to_live) {
  if (!wiring_->bucket.is_read_only()) {
    wiring_->uploader.renew(prefix, time_to_live);
  }
}

std::shared_ptr<Wait> Tier::fetch(const std::string& namespace_name,
                                  const std::shared_ptr<const store::LookupRequest>& request,
                                  std::chrono::milliseconds timeout) {
  return wiring_->fetcher.fetch(namespace_name, request, timeout);
}

std::shared_ptr<Wait> Tier::fetch_blocks(const std::string& namespace_name,
                                         const store::BlockLookupRequest& request,
                                         std::chrono::milliseconds timeout) {
  return wiring_->fetcher.fetch_blocks(namespace_name, request, timeout);
}

void Tier::count_late_lookup() {
  wiring_->fetcher.count_late_lookup();
}

Result<Cleared> Tier::clear(const store::ModelFilter& filter) {
  SC_TRY(wiring_->bucket.check_writable());
  return wiring_->remover.clear(filter);
}

Result<Cleared> Tier::evict(const Digest& prefix) {
  SC_TRY(wiring_->bucket.check_writable());
  return wiring_->remover.evict(prefix);
}

Result<Cleared> Tier::evict_writer(const std::string& writer) {
  SC_TRY(wiring_->bucket.check_writable());
  return wiring_->remover.evict_writer(writer);
}

Result<Swept> Tier::collect_garbage(uint64_t max_bytes) {
  SC_TRY(wiring_->bucket.check_writable());
  Swept swept;
  SC_TRY(wiring_->clears.sync());
  SC_TRY(remote::collect_garbage(wiring_->shared, max_bytes, swept));
  return swept;
}

Stats Tier::stats() const {
  const s3::Bucket& bucket = wiring_->bucket;
  const s3::Counters& counted = bucket.counters();
  const Status has_credentials = bucket.check_credentials();
  std::string failure = has_credentials ? wiring_->clears.failure() : has_credentials.error().message;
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
  wiring_->uploader.report(stats);
  wiring_->fetcher.report(stats);
  return stats;
}

}  // namespace statecache::remote
