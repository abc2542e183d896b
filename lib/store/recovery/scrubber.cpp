#include "store/recovery/scrubber.h"

#include <random>

namespace statecache::store {
namespace {

constexpr std::chrono::milliseconds kInterval{500};
constexpr double kMaxCreditSeconds = 2;

}  // namespace

Result<bool> FileCheck::next() {
  while (queue_.empty() && next_shard_ < ExtentMap::kShards) {
    queue_ = map_.extents_in(next_shard_++);
  }
  if (queue_.empty()) {
    return false;
  }
  const ExtentPtr extent = std::move(queue_.back());
  queue_.pop_back();
  const Status whole = verify_block_file(dir_, *extent);
  if (!whole && !dir_.volume(extent->volume).is_usable()) {
    return true;
  }
  if (!whole && !is_damage(whole.error())) {
    log::warning("can't check a block file: {}", whole.error().message);
    return whole.error();
  }
  // A file that was evicted meanwhile isn't damaged.
  if (whole || committer_.drop_damaged(extent, whole.error())) {
    ++verified_.files;
    verified_.bytes += extent->disk_bytes();
    verified_.damaged_files += whole ? 0 : 1;
  }
  return true;
}

// It starts anywhere, so that a daemon that restarts often doesn't check the same files each time.
Scrubber::Scrubber(const DataDir& dir, const SharedSettings& settings, const ExtentMap& map,
                   Committer& committer, SharedCounters& counters, const std::atomic<bool>& is_stopping)
    : settings_(settings),
      committer_(committer),
      counters_(counters),
      is_stopping_(is_stopping),
      pass_(dir, map, committer, std::random_device()() % ExtentMap::kShards) {}

void Scrubber::start() {
  thread_.repeat([] { return kInterval; }, [this] { run(); });
}

void Scrubber::run() {
  using Seconds = std::chrono::duration<double>;
  const auto now = std::chrono::steady_clock::now();
  const double elapsed = std::min(Seconds(now - std::exchange(last_run_, now)).count(), kMaxCreditSeconds);
  const auto settings = settings_.get();
  if (settings->scrub_interval.count() == 0) {
    return;
  }
  const double even_rate =
      static_cast<double>(committer_.summary().totals.disk_bytes) / Seconds(settings->scrub_interval).count();
  credit_bytes_ = std::min(credit_bytes_, 0.0) +
                  elapsed * std::min(even_rate, static_cast<double>(settings->scrub_rate_bytes));
  for (bool wrapped = false; credit_bytes_ > 0 && !is_stopping_;) {
    const uint64_t before = pass_.verified().bytes;
    const auto more = pass_.next();
    if (!more || (!*more && std::exchange(wrapped, true))) {
      break;
    }
    counters_.add(&Counters::scrubbed_bytes, pass_.verified().bytes - before);
    credit_bytes_ -= static_cast<double>(pass_.verified().bytes - before);
    if (!*more) {
      pass_.start_again();
    }
  }
}

}  // namespace statecache::store
