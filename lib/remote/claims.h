#pragma once

#include <memory>
#include <set>
#include <string>

#include "util/mutex.h"

namespace statecache::remote {

// The objects that are on their way, so that two threads don't move the same one. Thread-safe.
class Claims {
 public:
  // Holds the name for as long as the result lives. If another thread holds it, this waits for that first.
  std::shared_ptr<void> claim(const std::string& name) {
    const auto deadline = std::chrono::steady_clock::now() + kMaxWait;
    const util::MutexLock lock(mutex_);
    while (claimed_.contains(name) && released_.wait_until(mutex_, deadline)) {
    }
    return {nullptr, [this, claimed = claimed_.insert(name)](void*) { release(claimed); }};
  }

 private:
  // Two fetches that want keyed blocks in different orders would otherwise wait for each other.
  static constexpr std::chrono::seconds kMaxWait{5};

  void release(std::multiset<std::string>::iterator claimed) {
    {
      const util::MutexLock lock(mutex_);
      claimed_.erase(claimed);
    }
    released_.notify_all();
  }

  util::Mutex mutex_;
  util::CondVar released_;
  std::multiset<std::string> claimed_ SC_GUARDED_BY(mutex_);
};

}  // namespace statecache::remote
