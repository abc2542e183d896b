#include "remote/peers/announcer.h"

#include "util/log.h"
#include "util/try.h"

namespace statecache::peers {
namespace {

using namespace std::chrono_literals;

constexpr auto kHeartbeatInterval = 1s;
constexpr auto kPassInterval = kEntryLife / 3;
constexpr auto kManifestInterval = 1min;  // a directory that is full evicts what isn't used
constexpr auto kFarewellTimeout = 250ms;
// Puts that come within the pause share a batch. It also bounds what a fleet sends to a flushed directory.
constexpr auto kPause = 20ms;
constexpr size_t kChangesInBatch = 2048;
constexpr size_t kPassNodesInBatch = 256;
constexpr size_t kMaxWaitingNodes = 1 << 18;

}  // namespace

Announcer::~Announcer() {
  if (thread_.joinable()) {
    is_stopping_ = true;
    wake_.signal();
    thread_.join();
  }
}

void Announcer::start(std::string address) {
  address_ = std::move(address);
  is_sending_ = true;
  thread_ = std::thread([this] { run(); });
}

void Announcer::note_change() {
  if (!has_news_.exchange(true)) {
    wake_.signal();
  }
}

void Announcer::check_entries(std::span<const Digest> nodes) {
  for (const Digest& node : nodes) {
    if (store_.is_loaded() && !store_.has(node)) {
      doubtful_.with([&](std::vector<Digest>& doubtful) {
        if (doubtful.size() < kChangesInBatch) {
          doubtful.push_back(node);
        }
      });
      note_change();
    }
  }
}

void Announcer::run() {
  while (!is_stopping_) {
    is_sending_ = true;
    has_news_ = false;
    const Status sent = client::without_exceptions([this] { return step(); });
    if (failure_.exchange(sent ? "" : sent.error().message).empty() && !sent) {
      log::warning("can't tell the directory what this daemon holds: {}", sent.error().message);
    }
    const bool has_more = !sent || !changed_.empty() || is_in_pass();
    is_sending_ = has_more || Clock::now() >= next_pass_;
    const Clock::time_point retry = Clock::now() + kHeartbeatInterval;
    std::this_thread::sleep_for(kPause);
    while (!sent && !is_stopping_ && Clock::now() < retry) {
      wake_.wait_until(retry);
    }
    if (!has_more) {
      wake_.wait_until(next_heartbeat_);
    }
  }
  (void)directory_.remove_address(address_, Deadline(kFarewellTimeout));
}

Status Announcer::write_manifests() {
  for (const store::ModelNamespace& scope : store_.models()) {
    const auto seen = manifests_seen_at_.find(scope);
    bool is_there = seen != manifests_seen_at_.end();
    if (is_stopping_ || (is_there && Clock::now() < seen->second + kManifestInterval)) {
      continue;
    }
    if (is_there) {
      SC_ASSIGN(is_there, directory_.renew_manifest(scope, Deadline(kDirectoryTimeout)));
    }
    if (!is_there) {
      const auto manifest = store_.manifest(scope.manifest);
      if (!manifest || !*manifest) {
        continue;
      }
      SC_TRY(directory_.write_manifest(scope, **manifest, Deadline(kDirectoryTimeout)));
    }
    manifests_seen_at_[scope] = Clock::now();
  }
  return {};
}

Status Announcer::beat() {
  SC_ASSIGN(const bool was_known, directory_.renew_address(address_, Deadline(kDirectoryTimeout)));
  const Clock::time_point now = Clock::now();
  next_heartbeat_ = now + kHeartbeatInterval;
  if (!was_known) {
    has_lost_in_pass_ = has_lost_in_pass_ || is_in_pass();
    manifests_seen_at_.clear();
    next_pass_ = std::min(next_pass_, now);
  }
  return {};
}

Status Announcer::step() {
  if (Clock::now() >= next_heartbeat_) {
    SC_TRY(beat());
  }
  if (!store_.is_loaded()) {
    return {};
  }
  // What isn't withdrawn here is when a peer asks for it, or expires.
  if (const auto changed = store_.take_changed(); changed && changed_.size() < kMaxWaitingNodes) {
    changed_.insert(changed_.end(), changed->begin(), changed->end());
  } else {
    changed_.clear();
    next_pass_ = std::min(next_pass_, Clock::now());
  }
  if (!is_in_pass() && Clock::now() >= std::max(next_pass_, pass_ended_at_ + pass_pause_)) {
    next_shard_ = 0;
    manifests_seen_at_.clear();
    next_pass_ = Clock::now() + kPassInterval;
  }
  const bool was_in_pass = is_in_pass();
  std::ranges::copy(doubtful_.exchange({}), std::back_inserter(changed_));
  while (unsent_in_shard_.size() < kPassNodesInBatch && next_shard_ < store::Holdings::kShards) {
    std::ranges::copy(store_.nodes_in(next_shard_++), std::back_inserter(unsent_in_shard_));
  }
  SC_TRY(write_manifests());

  const auto changed_end =
      changed_.begin() + static_cast<ptrdiff_t>(std::min(changed_.size(), kChangesInBatch));
  const size_t left_in_shard = unsent_in_shard_.size() - std::min(unsent_in_shard_.size(), kPassNodesInBatch);
  std::vector<Entry> entries;
  const auto add = [&, id = directory_.id_of(address_)](const Digest& node) {
    entries.push_back({node, id, store_.has(node)});
  };
  std::for_each(changed_.begin(), changed_end, add);
  std::ranges::for_each(std::span(unsent_in_shard_).subspan(left_in_shard), add);
  SC_TRY(directory_.write_entries(entries, Deadline(kDirectoryTimeout)));
  changed_.erase(changed_.begin(), changed_end);
  unsent_in_shard_.resize(left_in_shard);
  if (was_in_pass && !is_in_pass()) {
    pass_ended_at_ = Clock::now();
    pass_pause_ = std::exchange(has_lost_in_pass_, false)
                      ? std::clamp<Clock::duration>(4 * pass_pause_, kHeartbeatInterval, kPassInterval)
                      : 0s;
  }
  return {};
}

}  // namespace statecache::peers
