#include "remote/fetch_queue.h"

#include "remote/parallel.h"
#include "util/log.h"

namespace statecache::remote {

FetchQueue::FetchQueue() {
  while (threads_.size() < kFetchThreads) {
    threads_.emplace_back([this] { run(); });
  }
}

FetchQueue::~FetchQueue() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

void FetchQueue::judge(Fetch& fetch) {
  if (Clock::now() <= fetch.deadline) {
    late_searches_ = 0;
  } else if (!fetch.is_judged && late_searches_ < kLateSearchesToStopWaiting) {
    ++late_searches_;
  }
  fetch.is_judged = true;
}

std::shared_ptr<Wait> FetchQueue::start(Work work, uint64_t bytes, Clock::duration time) {
  const Clock::time_point now = Clock::now();
  const std::lock_guard lock(mutex_);
  for (std::list<Fetch>* fetches : {&running_, &waiting_}) {
    for (Fetch& fetch : *fetches) {
      if (now > fetch.deadline) {
        judge(fetch);
      }
    }
  }
  if (waiting_.size() + running_.size() >= kMaxFetches || bytes_ + bytes > kMaxFetchBytes) {
    return nullptr;
  }
  const auto wait = std::make_shared<Wait>();
  waiting_.push_back({std::move(work), wait, bytes, now + time});
  bytes_ += bytes;
  changed_.notify_one();
  return late_searches_ < kLateSearchesToStopWaiting ? wait : nullptr;
}

void FetchQueue::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !waiting_.empty(); });
    if (stopping_) {
      return;
    }
    const auto fetch = waiting_.begin();
    running_.splice(running_.end(), waiting_, fetch);
    lock.unlock();
    const auto searched = [&] {
      const std::lock_guard judge_lock(mutex_);
      judge(*fetch);
    };
    const auto work = [&] { return Clock::now() > fetch->deadline ? Status() : fetch->work(searched); };
    // The message may quote a prompt's marks, so only the code is logged.
    if (const Status fetched = without_exceptions(work); !fetched) {
      log::debug("a fetch from the bucket ended with {}", to_string(fetched.error().code));
      if (fetched.error().code == ErrorCode::VersionMismatch && !has_met_newer_.exchange(true)) {
        log::warning("objects from a later release are misses: {}", fetched.error().message);
      }
    }
    lock.lock();
    fetch->wait->end();
    bytes_ -= fetch->bytes;
    running_.erase(fetch);
  }
}

size_t FetchQueue::size() const {
  const std::lock_guard lock(mutex_);
  return waiting_.size() + running_.size();
}

}  // namespace statecache::remote
