#pragma once

#include <functional>
#include <mutex>

namespace statecache::tier {

// Tells a lookup when its fetches have ended. Thread-safe.
class Wait {
 public:
  explicit Wait(size_t fetches) : left_(fetches) {}

  // `ended` is called at most once, from any thread, and must not wait. Gives false if they have ended
  // already.
  bool listen(std::function<void()> ended) {
    const std::lock_guard lock(mutex_);
    ended_ = std::move(ended);
    return left_ > 0;
  }
  // No call comes after this. Gives whether they have ended.
  bool leave() { return !listen(nullptr); }

  void end_one() {
    const std::lock_guard lock(mutex_);
    if (--left_ == 0 && ended_) {
      ended_();
    }
  }

 private:
  std::mutex mutex_;
  size_t left_;
  std::function<void()> ended_;
};

}  // namespace statecache::tier
