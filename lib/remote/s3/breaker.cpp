#include "remote/s3/breaker.h"

#include <algorithm>
#include <random>

#include "util/log.h"

namespace statecache::s3 {

std::chrono::milliseconds with_jitter(std::chrono::milliseconds time) {
  thread_local std::minstd_rand random(std::random_device{}());
  return std::chrono::milliseconds(std::uniform_int_distribution(time.count() / 2, time.count())(random));
}

Status Breaker::admit(Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  if (failures_ < kFailuresToOpen) {
    return {};
  }
  if (now < next_trial_) {
    return Error{ErrorCode::Unavailable, cause_};
  }
  pause_ = std::min(2 * pause_, kLongestPause);
  next_trial_ = now + with_jitter(pause_);
  return {};
}

void Breaker::succeed() {
  const std::lock_guard lock(mutex_);
  if (failures_ == kFailuresToOpen) {
    log::info("{} the bucket works again", activity_);
  }
  failures_ = 0;
}

void Breaker::fail(const Error& cause, Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  cause_ = cause.message;
  if (failures_ < kFailuresToOpen && ++failures_ == kFailuresToOpen) {
    pause_ = kFirstPause;
    next_trial_ = now + with_jitter(pause_);
    log::warning("{} the bucket fails, and is paused: {}", activity_, cause_);
  }
}

std::string Breaker::failure() const {
  const std::lock_guard lock(mutex_);
  return failures_ == kFailuresToOpen ? cause_ : "";
}

}  // namespace statecache::s3
