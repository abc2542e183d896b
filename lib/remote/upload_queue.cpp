#include "remote/upload_queue.h"

#include <fcntl.h>

#include <map>

#include "remote/s3/breaker.h"
#include "util/checksum.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr uint32_t kMaxFailures = 5;
constexpr std::chrono::milliseconds kRetryPause{500};

struct Slot {
  Digest node{};
  uint64_t tokens = 0;
  uint64_t is_keyed = 0;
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
      by_sequence.emplace(slot.sequence, Item{{slot.node, slot.tokens, slot.is_keyed != 0}, slots_});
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

void UploadQueue::free_slot(uint32_t slot, bool is_dropped) {
  write_slot(slot, util::as_text(Slot().bytes()));
  const util::MutexLock lock(mutex_);
  dropped_ += is_dropped ? 1 : 0;
  free_slots_.insert(slot);
}

void UploadQueue::push(const store::PrefixRef& prefix) {
  Item item{prefix};
  Slot slot{prefix.node, prefix.tokens, prefix.is_keyed ? 1U : 0U};
  {
    const util::MutexLock lock(mutex_);
    if (!free_slots_.empty()) {
      item.slot = free_slots_.extract(free_slots_.begin()).value();
    } else if (slots_ < kMaxQueuedUploads) {
      item.slot = slots_++;
    } else {
      item.slot = waiting_.front().slot;
      waiting_.pop_front();
      ++dropped_;
    }
    slot.sequence = ++last_sequence_;
  }
  slot.checksum = slot.own_checksum();
  write_slot(item.slot, util::as_text(slot.bytes()));
  {
    const util::MutexLock lock(mutex_);
    waiting_.push_back(item);
  }
  pushed_.notify_one();
}

std::optional<UploadQueue::Item> UploadQueue::take() {
  const util::MutexLock lock(mutex_);
  while (!stopping_ && waiting_.empty()) {
    pushed_.wait(mutex_);
  }
  if (stopping_) {
    return std::nullopt;
  }
  const Item item = waiting_.front();
  waiting_.pop_front();
  return item;
}

void UploadQueue::finish(const Item& item, bool is_dropped) {
  free_slot(item.slot, is_dropped);
}

void UploadQueue::retry(Item item, uint64_t written_objects) {
  item.failures += std::exchange(item.written_objects, written_objects) != written_objects ? 1 : 0;
  if (item.failures >= kMaxFailures) {
    free_slot(item.slot, true);
    return;
  }
  const auto pause_end = std::chrono::steady_clock::now() + s3::with_jitter(kRetryPause);
  const util::MutexLock lock(mutex_);
  while (!stopping_ && stopped_.wait_until(mutex_, pause_end)) {
  }
  waiting_.push_back(item);
}

void UploadQueue::stop() {
  {
    const util::MutexLock lock(mutex_);
    stopping_ = true;
  }
  pushed_.notify_all();
  stopped_.notify_all();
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
