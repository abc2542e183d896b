// Puts that run in order behind an engine, and the bound on the copies that they own. Thread-safe, within
// the process that made it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "client/process.h"
#include "statecache/capture.h"

namespace statecache::client {

// Bytes that count against a queue's bound for as long as this lives. Takes no lock, so a forked child may
// destroy its parent's.
class Reservation {
 public:
  explicit Reservation(std::shared_ptr<std::atomic<uint64_t>> total) : total_(std::move(total)) {}
  Reservation(Reservation&& other) noexcept : total_(other.total_), bytes_(std::exchange(other.bytes_, 0)) {}
  Reservation& operator=(Reservation&&) = delete;
  ~Reservation() { resize(0, 0); }

  // False, and no change, if growing would take the total past `limit`.
  bool resize(uint64_t bytes, uint64_t limit);

 private:
  std::shared_ptr<std::atomic<uint64_t>> total_;
  uint64_t bytes_ = 0;
};

class PutQueue : public std::enable_shared_from_this<PutQueue> {
 public:
  using Job = std::function<Result<PutResult>()>;

  // A forked child never destroys the queue that it inherits, whose lock another thread may have held.
  static std::shared_ptr<PutQueue> make(CaptureQueueOptions options);

  bool is_inherited() const { return generation_ != process_generation(); }
  uint64_t max_bytes() const { return options_.max_bytes; }
  Reservation reservation() const { return Reservation(held_bytes_); }

  // Calls `make_job` and queues its job, or counts a drop if there is no room for another.
  bool push(const std::function<Job()>& make_job);
  void count_admission(const Status& outcome);
  void count_drop(std::string reason);

  bool drain(std::chrono::milliseconds timeout);
  CaptureStats stats();

 private:
  explicit PutQueue(CaptureQueueOptions options) : options_(options) {}

  void run();

  const CaptureQueueOptions options_;
  const uint64_t generation_ = process_generation();
  const std::shared_ptr<std::atomic<uint64_t>> held_bytes_ = std::make_shared<std::atomic<uint64_t>>(0);

  std::mutex mutex_;
  std::condition_variable idle_;
  std::deque<Job> waiting_;
  CaptureStats stats_;  // a thread runs exactly while queued_puts isn't 0
};

}  // namespace statecache::client
