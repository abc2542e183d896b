#include "remote/bucket/upload_queue.h"

#include <fcntl.h>

#include <map>

#include "remote/names.h"
#include "remote/s3/breaker.h"
#include "util/checksum.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr uint32_t kMaxFailures = 5;
constexpr std::chrono::milliseconds kRetryPause{500};
constexpr std::chrono::seconds kDropLogInterval{10};
// Keyed blocks that are put one by one wait this long for others to share a bundle with.
constexpr std::chrono::milliseconds kLinger{50};

struct Slot {
  Digest node{};
  uint64_t tokens = 0;
  uint32_t is_keyed = 0;
  uint32_t reused_tokens = 0;
  uint64_t sequence = 0;
  uint64_t checksum = 0;

  util::Bytes bytes() const { return std::as_bytes(std::span(this, 1)); }
  uint64_t own_checksum() const { return util::checksum(bytes().first(offsetof(Slot, checksum))); }
};
static_assert(sizeof(Slot) == 64);

}  // namespace

Status UploadQueue::load(const std::string& path) {
  SC_ASSIGN(file_, util::File::open(path, O_RDWR | O_CREAT));
  SC_ASSIGN(const uint64_t file_bytes, file_.size());
  std::vector<Slot> slots(std::min<uint64_t>(file_bytes / sizeof(Slot), kMaxQueuedUploads));
  if (!file_.read_at(0, std::as_writable_bytes(std::span(slots)))) {
    slots.assign(slots.size(), {});
  }
  std::multimap<uint64_t, Item> by_sequence;
  const util::MutexLock lock(mutex_);
  for (const Slot& slot : slots) {
    if (slot.checksum == slot.own_checksum()) {
      by_sequence.emplace(slot.sequence, Item{.prefix = {slot.node, slot.tokens, slot.is_keyed != 0},
                                              .reused_tokens = slot.reused_tokens,
                                              .slot = slots_});
    } else {
      free_slots_.insert(slots_);
    }
    ++slots_;
  }
  for (const auto& [sequence, item] : by_sequence) {
    last_sequence_ = sequence;
    waiting_.push_back(item);
  }
  return {};
}

void UploadQueue::write_slot(uint32_t slot, std::string_view bytes) {
  (void)file_.write_at(slot * sizeof(Slot), bytes);  // the queue in memory goes on without it
}

uint32_t UploadQueue::take_slot() {
  if (!free_slots_.empty()) {
    return free_slots_.extract(free_slots_.begin()).value();
  }
  // Far fewer than the limit are taken or being written, so some are waiting.
  if (slots_ < kMaxQueuedUploads || waiting_.empty()) {
    return slots_++;
  }
  const uint32_t slot = waiting_.front().slot;
  waiting_.pop_front();
  ++dropped_;
  drop_reason_ = "the queue was full";
  return slot;
}

void UploadQueue::push(std::span<const store::PrefixRef> prefixes, uint64_t reused_tokens) {
  std::vector<Item> items;
  uint64_t sequence = 0;
  {
    const util::MutexLock lock(mutex_);
    for (const store::PrefixRef& prefix : prefixes) {
      items.push_back(
          {.prefix = prefix, .reused_tokens = static_cast<uint32_t>(reused_tokens), .slot = take_slot()});
    }
    sequence = std::exchange(last_sequence_, last_sequence_ + prefixes.size());
  }
  for (const Item& item : items) {
    Slot slot{item.prefix.node, item.prefix.tokens, item.prefix.is_keyed ? 1U : 0U, item.reused_tokens,
              ++sequence};
    slot.checksum = slot.own_checksum();
    write_slot(item.slot, util::as_text(slot.bytes()));
  }
  {
    const util::MutexLock lock(mutex_);
    waiting_.insert(waiting_.end(), items.begin(), items.end());
  }
  pushed_.notify_all();
}

void UploadQueue::push_renewal(const store::PrefixRef& prefix) {
  {
    const util::MutexLock lock(mutex_);
    const uint32_t slot = take_slot();
    waiting_.push_back({.prefix = prefix, .is_renewal = true, .slot = slot});
  }
  pushed_.notify_one();
}

void UploadQueue::log_drops(bool is_last) {
  const auto now = std::chrono::steady_clock::now();
  uint64_t count = 0;
  std::string reason;
  {
    const util::MutexLock lock(mutex_);
    if (dropped_ == logged_drops_ || (now < next_log_ && !is_last)) {
      return;
    }
    count = dropped_ - std::exchange(logged_drops_, dropped_);
    reason = drop_reason_;
    next_log_ = now + kDropLogInterval;
  }
  log::warning("dropped {} of the uploads to the bucket; the last because {}", count, reason);
}

std::vector<UploadQueue::Item> UploadQueue::take() {
  using Clock = std::chrono::steady_clock;
  std::vector<Item> items;
  Clock::time_point linger_end = Clock::time_point::max();
  while (items.empty()) {
    log_drops(false);
    const util::MutexLock lock(mutex_);
    if (stopping_) {
      break;
    }
    const bool are_few = !waiting_.empty() && waiting_.size() < kMaxBundleBlocks &&
                         waiting_.front().prefix.is_keyed && waiting_.back().prefix.is_keyed;
    linger_end = are_few ? std::min(linger_end, Clock::now() + kLinger) : Clock::time_point::max();
    if (are_few && Clock::now() < linger_end) {
      pushed_.wait_until(mutex_, linger_end);
    } else if (waiting_.empty() && dropped_ == logged_drops_) {
      pushed_.wait(mutex_);
    } else if (waiting_.empty()) {
      const auto deadline = next_log_;
      pushed_.wait_until(mutex_, deadline);
    } else {
      do {
        items.push_back(waiting_.front());
        waiting_.pop_front();
      } while (items.back().prefix.is_keyed && items.size() < kMaxUploadBatch && !waiting_.empty() &&
               waiting_.front().prefix.is_keyed);
    }
  }
  return items;
}

void UploadQueue::finish(const Item& item) {
  write_slot(item.slot, util::as_text(Slot().bytes()));
  const util::MutexLock lock(mutex_);
  free_slots_.insert(item.slot);
}

void UploadQueue::drop(const Item& item, std::string reason) {
  {
    const util::MutexLock lock(mutex_);
    ++dropped_;
    drop_reason_ = std::move(reason);
  }
  finish(item);
}

void UploadQueue::retry(std::vector<Item> items, uint64_t written_objects, const std::string& reason) {
  for (Item& item : items) {
    item.failures += std::exchange(item.written_objects, written_objects) != written_objects ? 1 : 0;
    if (item.failures >= kMaxFailures) {
      drop(item, reason);
    }
  }
  std::erase_if(items, [](const Item& item) { return item.failures >= kMaxFailures; });
  if (items.empty()) {
    return;
  }
  const auto pause_end = std::chrono::steady_clock::now() + s3::with_jitter(kRetryPause);
  {
    const util::MutexLock lock(mutex_);
    while (!stopping_ && stopped_.wait_until(mutex_, pause_end)) {
    }
    waiting_.insert(waiting_.end(), items.begin(), items.end());
  }
  pushed_.notify_all();
}

void UploadQueue::stop() {
  {
    const util::MutexLock lock(mutex_);
    stopping_ = true;
  }
  pushed_.notify_all();
  stopped_.notify_all();
  log_drops(true);
}

size_t UploadQueue::size() const {
  const util::MutexLock lock(mutex_);
  return slots_ - free_slots_.size();
}

uint64_t UploadQueue::dropped() const {
  const util::MutexLock lock(mutex_);
  return dropped_;
}

}  // namespace statecache::remote
