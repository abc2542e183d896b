#include "remote/tier.h"

#include <future>

#include "manifest/enum_names.h"
#include "remote/evicted_objects.h"
#include "remote/fetch.h"
#include "remote/fetch_queue.h"
#include "remote/parallel.h"
#include "remote/sweep.h"
#include "remote/upload.h"
#include "remote/upload_queue.h"
#include "store/data_dir.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr size_t kUploadThreads = 4;
constexpr int kMissedPolls = 3;  // then a fetch or an upload reads the clears first
constexpr std::chrono::seconds kMaxFirstPollWait{2};

uint64_t bytes_of(const Prompt& prompt) {
  uint64_t bytes = prompt.length() * prompt.tokens.size() * sizeof(uint32_t);
  for (const MediaMark& mark : prompt.marks) {
    bytes += sizeof mark + mark.digest.size();
  }
  return bytes;
}

}  // namespace

struct Tier::Parts {
  Parts(const Settings& given, store::Store& store, s3::Location location)
      : settings(given),
        bucket(std::move(location), s3::find_credentials(given.bucket)),
        control(store),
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
    bucket.set_credentials(credentials);
    if (!credentials && could_read_credentials && bucket.check_credentials()) {
      log::warning("keeping the S3 credentials that were read before: {}", credentials.error().message);
    }
    could_read_credentials = credentials.has_value();
  }

  Status poll() {
    renew_credentials();
    // Taken first: whoever clears or evicts after this sync finds these in the bucket.
    std::vector<RecentUploads::Upload> recent = context.recent_uploads.take();
    Status synced = clears.sync();
    const std::unique_lock lock(sweep_mutex, std::try_to_lock);
    if (!synced || !lock) {
      for (RecentUploads::Upload& upload : recent) {
        context.recent_uploads.add(std::move(upload));
      }
      return synced;
    }
    Swept swept;
    for (const Status& removed : {sweep_sent(swept), remove_late_uploads(context, recent)}) {
      if (!removed) {
        log::warning("removed state is left in the bucket until `statecache gc`: {}",
                     removed.error().message);
      }
    }
    return {};
  }

  Status sweep_sent(Swept& swept) {
    const Evictions evictions = clears.take_sent_evictions();
    for (const store::ModelFilter& filter : clears.take_sent()) {
      SC_TRY(remove_cleared(context, filter, swept));
    }
    return remove_evicted(context, evictions, swept);
  }

  // Ends a clear or an eviction. For the holder of sweep_mutex.
  Cleared send_and_sweep(const store::Removed& local) {
    Cleared cleared{.local = local};
    Status done = clears.sync();
    cleared.reached = done || clears.pending() == 0;
    done = cleared.reached ? sweep_sent(cleared.swept) : done;
    cleared.error = done ? "" : done.error().message;
    return cleared;
  }

  Status check_room_for_eviction() const {
    if (clears.rules().evictions.size() + clears.pending() < kMaxEvictions) {
      return {};
    }
    return util::fail(ErrorCode::Refused,
                      "the bucket records {} evictions, which is the limit; a `clear` replaces those that it "
                      "covers, and `evict --local` needs no record",
                      kMaxEvictions);
  }

  void poll_until(const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    for (bool is_first = true; !stop.stop_requested(); is_first = false) {
      (void)without_exceptions([this] { return poll(); });  // the breakers and the clear log say what fails
      if (is_first) {
        first_poll.set_value();
      }
      never.wait_for(lock, stop, settings.poll_interval, [] { return false; });
    }
  }

  const Settings settings;
  s3::Bucket bucket;
  store::Control control;
  store::Exchange exchange;
  ClearLog clears;
  Context context{bucket, exchange, clears};
  Downloads downloads{context};
  UploadQueue uploads;
  SeenObjects renewed_hits;
  std::promise<void> first_poll;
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
  std::unique_ptr<Tier> tier(new Tier(std::make_unique<Parts>(settings, store, std::move(location))));
  Parts& parts = *tier->parts_;
  SC_TRY(parts.clears.load());
  SC_TRY(parts.uploads.load(parts.exchange.path_of(store::kUploadsFile)));
  const std::future<void> first_poll = parts.first_poll.get_future();
  parts.threads.emplace_back([&parts](const std::stop_token& stop) { parts.poll_until(stop); });
  for (size_t i = 0; i < kUploadThreads; ++i) {
    parts.threads.emplace_back([&parts] { parts.upload_all(); });
  }
  if (store.stats().held.files() > 0) {
    first_poll.wait_for(kMaxFirstPollWait);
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

void Tier::note_hit(const store::PrefixRef& prefix, std::chrono::milliseconds time_to_live) {
  const std::string name = fmt::format("{} {}", to_hex(prefix.node), prefix.tokens);
  if (!parts_->renewed_hits.has(name, 0)) {
    // More often than objects need renewing, so that one of these comes in time.
    parts_->renewed_hits.add(
        name, 0, Label::make(0, util::now_us(), (time_to_live + std::chrono::milliseconds(3)) / 4));
    upload(prefix);
  }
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
  const store::ModelNamespace scope{namespace_name, request.manifest};
  std::vector<std::string> keys = parts_->exchange.absent_blocks(scope, request.keys);
  if (keys.empty()) {
    return nullptr;
  }
  uint64_t bytes = 0;
  for (const std::string& key : keys) {
    bytes += key.size() + sizeof(std::string);
  }
  const auto work = [&parts = *parts_, scope, keys = std::move(keys)](const std::function<void()>& searched) {
    return remote::fetch_blocks(parts.context, parts.downloads, scope, keys, searched);
  };
  ++parts_->lookups;
  auto wait = parts_->fetches.start(work, bytes, timeout);
  parts_->late_lookups += wait ? 0 : 1;
  return wait;
}

void Tier::count_late_lookup() {
  ++parts_->late_lookups;
}

Result<Cleared> Tier::clear(const store::ModelFilter& filter) {
  const std::lock_guard lock(parts_->sweep_mutex);
  SC_ASSIGN(const store::Removed removed, parts_->clears.clear(filter));
  return parts_->send_and_sweep(removed);
}

Result<Cleared> Tier::evict(const Digest& prefix) {
  const std::lock_guard lock(parts_->sweep_mutex);
  SC_TRY(parts_->check_room_for_eviction());
  SC_ASSIGN(const std::vector<store::NodeSpan> path, parts_->control.eviction_path(prefix));
  if (path.empty()) {
    return util::invalid("prefix {} isn't stored any more", to_hex(prefix));
  }
  // The block itself goes at once, since learning what the blocks before it serve can take long.
  SC_ASSIGN(store::Removed removed, parts_->clears.evict({.cuts = {{path.front().last, 0}}}));
  if (path.size() == 1) {
    return parts_->send_and_sweep(removed);
  }
  const Status synced = parts_->clears.sync();
  const Result<size_t> unshared = synced ? count_unshared_nodes(parts_->context, path) : synced.error();
  Result<store::Removed> above = store::Removed();
  if (!unshared) {
    // The whole fleet may be using them.
    above = parts_->control.evict_from(path.back().last, INT64_MAX);
  } else if (*unshared > 1) {
    above = parts_->clears.evict({.cuts = {{path[*unshared - 1].last, 0}}});
  }
  if (!above) {
    return above.error();
  }
  removed.files += above->files;
  removed.disk_bytes += above->disk_bytes;
  Cleared cleared = parts_->send_and_sweep(removed);
  if (!unshared) {
    cleared.error = fmt::format("{}; the blocks before the named one were removed only from this daemon",
                                cleared.error.empty() ? unshared.error().message : cleared.error);
  }
  return cleared;
}

Result<Cleared> Tier::evict_writer(const std::string& writer) {
  if (const Status valid = model::validate_name(writer); !valid) {
    return util::invalid("no client can have that name: {}", valid.error().message);
  }
  const std::lock_guard lock(parts_->sweep_mutex);
  SC_TRY(parts_->check_room_for_eviction());
  SC_ASSIGN(const store::Removed removed, parts_->clears.evict({.writers = {{writer, 0}}}));
  return parts_->send_and_sweep(removed);
}

Result<Swept> Tier::collect_garbage(uint64_t max_bytes) {
  Swept swept;
  SC_TRY(parts_->clears.sync());
  SC_TRY(remote::collect_garbage(parts_->context, max_bytes, swept));
  return swept;
}

Stats Tier::stats() const {
  const s3::Bucket& bucket = parts_->bucket;
  const s3::Counters& counted = bucket.counters();
  const Status has_credentials = bucket.check_credentials();
  std::string failure = has_credentials ? parts_->clears.failure() : has_credentials.error().message;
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

}  // namespace statecache::remote
