#include "util/worker_thread.h"

#include <optional>

namespace statecache::util {

WorkerThread::WorkerThread() : thread_([this] { run(); }) {}

WorkerThread::~WorkerThread() {
  is_stopping_ = true;
  wake_.signal();
  thread_.join();
}

void WorkerThread::post(std::function<void()> job) {
  jobs_.with([&](auto& jobs) { jobs.push_back(std::move(job)); });
  wake_.signal();
}

void WorkerThread::repeat(Interval interval, std::function<void()> job) {
  post([this, interval = std::move(interval), job = std::move(job)] {
    interval_ = interval;
    repeated_ = job;
  });
}

void WorkerThread::run() {
  using Clock = CondVar::Clock;
  std::optional<Clock::time_point> last_start;
  while (true) {
    const bool is_last_round = is_stopping_;
    for (auto& job : jobs_.exchange({})) {
      std::exchange(job, nullptr)();
    }
    if (is_last_round) {
      return;
    }
    if (repeated_ && (!last_start || Clock::now() >= *last_start + interval_())) {
      last_start = Clock::now();
      repeated_();
    }
    wake_.wait_until(repeated_ ? *last_start + interval_() : Clock::now() + std::chrono::hours(1));
  }
}

}  // namespace statecache::util
