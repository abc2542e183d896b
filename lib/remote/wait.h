#pragma once

#include <atomic>
#include <functional>

#include "util/mutex.h"

namespace statecache::remote {

// Tells a lookup when its fetch has ended. Thread-safe.
class Wait {
 public:
  // `ended` is called at most once, from any thread, and must not wait. Gives false if it has ended
  // already.
  bool listen(std::function<void()> ended) {
    const util::MutexLock lock(mutex_);
    ended_ = std::move(ended);
    return !has_ended_;
  }
  // No call comes after this. Gives whether it has ended.
  bool leave() { return !listen(nullptr); }

  // Ends `next` when this one ends, or now if it has.
  void pass_on(const std::shared_ptr<Wait>& next) {
    {
      const util::MutexLock lock(mutex_);
      if (!has_ended_) {
        next_ = next;
        return;
      }
    }
    next->end();
  }

  void end() {
    std::shared_ptr<Wait> next;
    {
      const util::MutexLock lock(mutex_);
      has_ended_ = true;
      if (ended_) {
        ended_();
      }
      next = std::move(next_);
    }
    if (next != nullptr) {
      next->end();
    }
  }

  std::atomic<bool> is_for_peers = false;  // otherwise it waits for the bucket

 private:
  util::Mutex mutex_;
  bool has_ended_ SC_GUARDED_BY(mutex_) = false;
  std::function<void()> ended_ SC_GUARDED_BY(mutex_);
  std::shared_ptr<Wait> next_ SC_GUARDED_BY(mutex_);
};

}  // namespace statecache::remote
