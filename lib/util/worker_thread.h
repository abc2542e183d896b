// A thread that runs jobs one after another. State that only its jobs touch needs no lock, however long they
// wait for a disk or a network. Thread-safe.
#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <thread>
#include <vector>

#include "util/mutex.h"

namespace statecache::util {

class WorkerThread {
 public:
  using Interval = std::function<std::chrono::milliseconds()>;

  WorkerThread();
  // Runs the jobs that are queued, and joins the thread.
  ~WorkerThread();

  void post(std::function<void()> job);

  // The job may outlast the future, so it must own what it uses.
  template <class Job>
  auto start(Job job) {
    const auto task = std::make_shared<std::packaged_task<decltype(job())()>>(std::move(job));
    auto result = task->get_future();
    post([task] { (*task)(); });
    return result;
  }

  // Waits for the job, and passes on its result or its exception. Not for use within a job of this thread.
  template <class Job>
  auto call(const Job& job) {
    return start(std::cref(job)).get();
  }

  // Runs the job now, and then each time that the interval has passed since its last start. The interval is
  // read again after any other job.
  void repeat(Interval interval, std::function<void()> job);

 private:
  void run();

  Event wake_;
  Guarded<std::vector<std::function<void()>>> jobs_;
  std::atomic<bool> is_stopping_ = false;
  // For its own thread.
  Interval interval_;
  std::function<void()> repeated_;
  std::thread thread_;
};

}  // namespace statecache::util
