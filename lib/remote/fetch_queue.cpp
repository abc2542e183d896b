#include "remote/fetch_queue.h"

#include "remote/parallel.h"
#include "util/log.h"

namespace statecache::remote {

uint64_t fetch_bytes_of(const Prompt& prompt) {
  uint64_t bytes = prompt.length() * prompt.tokens.size() * sizeof(uint32_t);
  for (const MediaMark& mark : prompt.marks) {
    bytes += sizeof mark + mark.digest.size();
  }
  return bytes;
}

uint64_t fetch_bytes_of(std::span<const std::string> keys) {
  uint64_t bytes = 0;
  for (const std::string& key : keys) {
    bytes += key.size() + sizeof(std::string);
  }
  return bytes;
}

FetchQueue::FetchQueue() {
  while (threads_.size() < kFetchThreads) {
    threads_.emplace_back([this] {
      while (const auto fetch = take()) {
        run(*fetch);
      }
    });
  }
}

FetchQueue::~FetchQueue() {
  {
    const util::MutexLock lock(mutex_);
    stopping_ = true;
  }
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

std::shared_ptr<Wait> FetchQueue::start(Work work, uint64_t bytes, Clock::duration time,
                                        std::function<void()> then) {
  const Clock::time_point now = Clock::now();
  auto wait = std::make_shared<Wait>();
  {
    const util::MutexLock lock(mutex_);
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
    waiting_.push_back({std::move(work), std::move(then), wait, bytes, now + time});
    bytes_ += bytes;
    wait = late_searches_ < kLateSearchesToStopWaiting ? wait : nullptr;
  }
  changed_.notify_one();
  return wait;
}

std::optional<std::list<FetchQueue::Fetch>::iterator> FetchQueue::take() {
  const util::MutexLock lock(mutex_);
  while (!stopping_ && waiting_.empty()) {
    changed_.wait(mutex_);
  }
  if (stopping_) {
    return std::nullopt;
  }
  const auto fetch = waiting_.begin();
  running_.splice(running_.end(), waiting_, fetch);
  return fetch;
}

void FetchQueue::run(std::list<Fetch>::iterator fetch) {
  const auto searched = [&] {
    const util::MutexLock lock(mutex_);
    judge(*fetch);
  };
  const auto work = [&] { return Clock::now() > fetch->deadline ? Status() : fetch->work(searched); };
  // The message may quote a prompt's marks, so only the code is logged.
  if (const Status fetched = without_exceptions(work); !fetched) {
    log::debug("a fetch ended with {}", to_string(fetched.error().code));
    if (fetched.error().code == ErrorCode::VersionMismatch && !has_met_newer_.exchange(true)) {
      log::warning("objects from a later release are misses: {}", fetched.error().message);
    }
  }
  if (fetch->then) {
    (void)without_exceptions([&] {
      fetch->then();
      return Status();
    });
  }
  std::list<Fetch> ended;
  {
    const util::MutexLock lock(mutex_);
    bytes_ -= fetch->bytes;
    ended.splice(ended.end(), running_, fetch);
  }
  ended.front().wait->end();
}

size_t FetchQueue::size() const {
  const util::MutexLock lock(mutex_);
  return waiting_.size() + running_.size();
}

}  // namespace statecache::remote
