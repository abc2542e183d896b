#include "tier/tier.h"

#include "store/data_dir.h"
#include "tier/fetch.h"
#include "tier/fetch_queue.h"
#include "tier/parallel.h"
#include "tier/sweep.h"
#include "tier/upload.h"
#include "tier/upload_queue.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::tier {
namespace {

constexpr size_t kUploadThreads = 4;
constexpr int kMissedPolls = 3;  // then a fetch or an upload reads the clears first

uint64_t bytes_of(const Prompt& prompt) {
  uint64_t bytes = prompt.length() * prompt.tokens.size() * sizeof(uint32_t);
  for (const MediaMark& mark : prompt.marks) {
    bytes += sizeof mark + mark.digest.size();
  }
  return bytes;
}

}  // namespace

struct Tier::Parts {
  Parts(const Settings& given, store::Store& store, s3::Location location, s3::Credentials credentials)
      : settings(given),
        bucket(std::move(location), std::move(credentials)),
        exchange(store),
        clears(bucket, store, exchange.path_of(store::kTierFile), kMissedPolls * given.poll_interval) {}

  void upload_all() {
    while (const auto item = uploads.take()) {
      const Status sent = without_exceptions([&] { return upload_prefix(context, item->prefix); });
      const ErrorCode code = sent ? ErrorCode::Internal : sent.error().code;
      if (code == ErrorCode::Unavailable || code == ErrorCode::Busy || code == ErrorCode::VersionMismatch) {
        uploads.retry(*item, context.uploaded_objects);
        continue;
      }
      if (!sent) {
        log::debug("an upload was dropped: {}", sent.error().message);
      }
      uploads.finish(*item, !sent);
    }
  }

  // Temporary credentials are renewed in their file. One that is half written keeps the old ones.
  void renew_credentials() {
    const auto credentials = s3::find_credentials(settings.bucket);
    if (credentials) {
      bucket.set_credentials(*credentials);
    } else if (could_read_credentials) {
      log::warning("keeping the S3 credentials that were read before: {}", credentials.error().message);
    }
    could_read_credentials = credentials.has_value();
  }

  Status poll() {
    renew_credentials();
    SC_TRY(clears.sync());
    const std::unique_lock lock(sweep_mutex, std::try_to_lock);
    Swept swept;
    return lock ? sweep_sent_clears(swept) : Status();
  }

  Status sweep_sent_clears(Swept& swept) {
    const std::vector<store::ScopeFilter> sent = clears.take_sent();
    for (const store::ScopeFilter& filter : sent) {
      SC_TRY(remove_cleared(context, filter, swept));
    }
    return {};
  }

  void poll_until(const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    while (!stop.stop_requested()) {
      (void)without_exceptions([this] { return poll(); });  // the breakers and the clear log say what fails
      never.wait_for(lock, stop, settings.poll_interval, [] { return false; });
    }
  }

  const Settings settings;
  s3::Bucket bucket;
  store::Exchange exchange;
  ClearLog clears;
  Context context{bucket, exchange, clears};
  Downloads downloads{context};
  UploadQueue uploads;
  std::mutex sweep_mutex;              // so that a clear deletes, and counts, its own objects
  bool could_read_credentials = true;  // only the polling thread uses it
  std::atomic<uint64_t> lookups = 0;
  std::atomic<uint64_t> late_lookups = 0;
  // Last, so that their threads end first.
  FetchQueue fetches;
  std::vector<std::jthread> threads;
};

Status check_settings(const Settings& settings) {
  if (!settings.bucket.url.empty()) {
    SC_TRY(s3::find_location(settings.bucket));
    SC_TRY(s3::find_credentials(settings.bucket));
  }
  return {};
}

Result<std::unique_ptr<Tier>> Tier::open(const Settings& settings, store::Store& store) {
  SC_ASSIGN(s3::Location location, s3::find_location(settings.bucket));
  SC_ASSIGN(s3::Credentials credentials, s3::find_credentials(settings.bucket));
  std::unique_ptr<Tier> tier(
      new Tier(std::make_unique<Parts>(settings, store, std::move(location), std::move(credentials))));
  Parts& parts = *tier->parts_;
  SC_TRY(parts.clears.load());
  SC_TRY(parts.uploads.load(parts.exchange.path_of(store::kUploadsFile)));
  parts.threads.emplace_back([&parts](const std::stop_token& stop) { parts.poll_until(stop); });
  for (size_t i = 0; i < kUploadThreads; ++i) {
    parts.threads.emplace_back([&parts] { parts.upload_all(); });
  }
  return tier;
}

Tier::Tier(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

Tier::~Tier() {
  interrupt();
}

void Tier::interrupt() {
  parts_->uploads.stop();
  parts_->bucket.stop();
}

void Tier::upload(const store::PrefixRef& prefix) {
  parts_->uploads.push(prefix);
}

std::shared_ptr<Wait> Tier::fetch(const std::string& namespace_name,
                                  const std::shared_ptr<const store::LookupRequest>& request,
                                  std::chrono::milliseconds timeout) {
  const auto work = [&parts = *parts_, namespace_name, request](const std::function<void()>& searched) {
    return fetch_prefix(parts.context, parts.downloads, namespace_name, *request, searched);
  };
  ++parts_->lookups;
  auto wait = parts_->fetches.start(work, bytes_of(request->prompt), timeout);
  parts_->late_lookups += wait ? 0 : 1;
  return wait;
}

std::shared_ptr<Wait> Tier::fetch_blocks(const std::string& namespace_name,
                                         const store::BlockLookupRequest& request,
                                         std::chrono::milliseconds timeout) {
  const store::ScopeKey scope{namespace_name, request.manifest};
  std::vector<std::string> keys = parts_->exchange.absent_blocks(scope, request.keys);
  if (keys.empty()) {
    return nullptr;
  }
  uint64_t bytes = 0;
  for (const std::string& key : keys) {
    bytes += key.size() + sizeof(std::string);
  }
  const auto work = [&parts = *parts_, scope, keys = std::move(keys)](const std::function<void()>& searched) {
    return tier::fetch_blocks(parts.context, parts.downloads, scope, keys, searched);
  };
  ++parts_->lookups;
  auto wait = parts_->fetches.start(work, bytes, timeout);
  parts_->late_lookups += wait ? 0 : 1;
  return wait;
}

void Tier::count_late_lookup() {
  ++parts_->late_lookups;
}

Result<Cleared> Tier::clear(const store::ScopeFilter& filter) {
  Cleared cleared;
  const std::lock_guard lock(parts_->sweep_mutex);
  SC_ASSIGN(cleared.local, parts_->clears.clear(filter));
  Status done = parts_->clears.sync();
  cleared.reached = done || parts_->clears.pending() == 0;
  done = cleared.reached ? parts_->sweep_sent_clears(cleared.swept) : done;
  cleared.error = done ? "" : done.error().message;
  return cleared;
}

Result<Swept> Tier::collect_garbage(uint64_t max_bytes) {
  Swept swept;
  SC_TRY(parts_->clears.sync());
  SC_TRY(tier::collect_garbage(parts_->context, max_bytes, swept));
  return swept;
}

Stats Tier::stats() const {
  const s3::Bucket& bucket = parts_->bucket;
  const s3::Counters& counted = bucket.counters();
  std::string failure = parts_->clears.failure();
  failure = failure.empty() ? bucket.read_failure() : failure;
  failure = failure.empty() ? bucket.write_failure() : failure;
  return {.url = bucket.location().url(),
          .endpoint = bucket.location().endpoint,
          .failure = failure,
          .queued_uploads = parts_->uploads.size(),
          .fetches = parts_->fetches.size(),
          .pending_clears = parts_->clears.pending(),
          .lookups = parts_->lookups,
          .late_lookups = parts_->late_lookups,
          .fetched_objects = parts_->context.fetched_objects,
          .uploaded_objects = parts_->context.uploaded_objects,
          .damaged_objects = parts_->context.damaged_objects,
          .dropped_uploads = parts_->uploads.dropped(),
          .requests = counted.requests,
          .failed_requests = counted.failed_requests,
          .skipped_requests = counted.skipped_requests,
          .received_bytes = counted.received_bytes,
          .sent_bytes = counted.sent_bytes};
}

}  // namespace statecache::tier
