#pragma once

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

  void end() {
    const util::MutexLock lock(mutex_);
    has_ended_ = true;
    if (ended_) {
      ended_();
    }
  }

 private:
  util::Mutex mutex_;
  bool has_ended_ SC_GUARDED_BY(mutex_) = false;
  std::function<void()> ended_ SC_GUARDED_BY(mutex_);
};

}  // namespace statecache::remote
