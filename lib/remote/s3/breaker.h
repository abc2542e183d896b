// Stops asking a server that keeps failing, and lets one request through now and then. Thread-safe.
#pragma once

#include <chrono>
#include <mutex>
#include <string>

#include "statecache/error.h"

namespace statecache::s3 {

// Between half of that time and all of it, so that a fleet doesn't come back in step.
std::chrono::milliseconds with_jitter(std::chrono::milliseconds time);

class Breaker {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr uint32_t kFailuresToOpen = 5;
  static constexpr std::chrono::milliseconds kFirstPause{500};
  static constexpr std::chrono::milliseconds kLongestPause{16'000};

  // `activity` completes "... the bucket fails".
  explicit Breaker(std::string activity) : activity_(std::move(activity)) {}

  // Fails with Unavailable, and the last cause, unless a request may go now.
  Status admit(Clock::time_point now = Clock::now());
  void succeed();
  void fail(const Error& cause, Clock::time_point now = Clock::now());

  // Why it is open; empty if it isn't.
  std::string failure() const;

 private:
  const std::string activity_;
  mutable std::mutex mutex_;
  uint32_t failures_ = 0;  // in a row, up to kFailuresToOpen
  std::string cause_;
  std::chrono::milliseconds pause_{};
  Clock::time_point next_trial_;
};

}  // namespace statecache::s3
