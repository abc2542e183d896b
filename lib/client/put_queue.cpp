#include "client/put_queue.h"

namespace statecache::client {

bool Reservation::resize(uint64_t bytes, uint64_t limit) {
  if (bytes == bytes_) {
    return true;
  }
  uint64_t total = total_->load();
  do {
    if (bytes > bytes_ && bytes - bytes_ > limit - std::min(total, limit)) {
      return false;
    }
  } while (!total_->compare_exchange_weak(total, total - bytes_ + bytes));
  bytes_ = bytes;
  return true;
}

std::shared_ptr<PutQueue> PutQueue::make(CaptureQueueOptions options) {
  return {new PutQueue(options), [](const PutQueue* queue) {
            if (!queue->is_inherited()) {
              delete queue;
            }
          }};
}

bool PutQueue::push(const std::function<Job()>& make_job) {
  const std::lock_guard lock(mutex_);
  if (stats_.queued_puts >= options_.max_puts) {
    ++stats_.dropped_puts;
    stats_.last_error = fmt::format("a put was dropped: the queue has its limit of {}", options_.max_puts);
    return false;
  }
  if (stats_.queued_puts == 0) {
    // Detached, so that nothing ever has to wait for a daemon that has stalled.
    std::jthread thread = start_thread([self = shared_from_this()] { self->run(); });
    if (!thread.joinable()) {
      ++stats_.dropped_puts;
      stats_.last_error = "a put was dropped: the system has no thread to give";
      return false;
    }
    thread.detach();
  }
  waiting_.push_back(make_job());
  ++stats_.queued_puts;
  return true;
}

void PutQueue::run() {
  std::unique_lock lock(mutex_);
  while (!waiting_.empty()) {
    Job job = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    const Result<PutResult> result = without_exceptions(job);
    job = nullptr;  // frees the copies before a drain can end
    lock.lock();
    --stats_.queued_puts;
    if (result) {
      ++stats_.stored_puts;
    } else {
      ++stats_.failed_puts;
      stats_.last_error = result.error().message;
    }
  }
  idle_.notify_all();
}

void PutQueue::count_admission(const Status& outcome) {
  const std::lock_guard lock(mutex_);
  if (outcome) {
    ++stats_.admitted;
  } else {
    ++stats_.refused;
    stats_.last_error = outcome.error().message;
  }
}

void PutQueue::count_drop(std::string reason) {
  const std::lock_guard lock(mutex_);
  ++stats_.dropped_puts;
  stats_.last_error = std::move(reason);
}

bool PutQueue::drain(std::chrono::milliseconds timeout) {
  constexpr std::chrono::milliseconds kLongest = std::chrono::hours(24 * 365);  // the clock can't overflow
  std::unique_lock lock(mutex_);
  return idle_.wait_for(lock, std::min(timeout, kLongest), [&] { return stats_.queued_puts == 0; });
}

CaptureStats PutQueue::stats() {
  const std::lock_guard lock(mutex_);
  CaptureStats stats = stats_;
  stats.held_bytes = held_bytes_->load();
  return stats;
}

}  // namespace statecache::client
