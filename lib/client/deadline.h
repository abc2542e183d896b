#pragma once

#include <algorithm>
#include <chrono>
#include <string_view>

#include "util/fail.h"

namespace statecache::client {

// When one call must have returned. A plain value.
class Deadline {
 public:
  using Clock = std::chrono::steady_clock;
  using Milliseconds = std::chrono::milliseconds;

  explicit Deadline(Milliseconds timeout)
      : timeout_(std::clamp(timeout, Milliseconds::zero(), kMaxTimeout)), end_(Clock::now() + timeout_) {}

  // For work that must not wait at all.
  static Deadline now() { return Deadline(Milliseconds::zero()); }

  bool passed() const { return Clock::now() >= end_; }
  Milliseconds left() const {
    return std::max(std::chrono::ceil<Milliseconds>(end_ - Clock::now()), Milliseconds::zero());
  }

  // `activity` completes "timed out while ...".
  Error error(std::string_view activity) const {
    return util::fail(ErrorCode::DeadlineExceeded, "timed out after {} ms while {}", timeout_.count(),
                      activity);
  }
  Status check(std::string_view activity) const { return passed() ? Status(error(activity)) : Status(); }

 private:
  static constexpr Milliseconds kMaxTimeout = std::chrono::days(24);  // fits poll's int

  Milliseconds timeout_;
  Clock::time_point end_;
};

}  // namespace statecache::client
