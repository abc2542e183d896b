#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <string>

namespace statecache::remote {

// The objects that are on their way, so that two threads don't move the same one. Thread-safe.
class Claims {
 public:
  // Holds the name for as long as the result lives. If another thread holds it, this waits for that first.
  std::shared_ptr<void> claim(const std::string& name) {
    std::unique_lock lock(mutex_);
    released_.wait_for(lock, kMaxWait, [&] { return !claimed_.contains(name); });
    const auto claimed = claimed_.insert(name);
    lock.unlock();
    return {nullptr, [this, claimed](void*) {
              const std::lock_guard release_lock(mutex_);
              claimed_.erase(claimed);
              released_.notify_all();
            }};
  }

 private:
  // Two fetches that want keyed blocks in different orders would otherwise wait for each other.
  static constexpr std::chrono::seconds kMaxWait{5};

  std::mutex mutex_;
  std::condition_variable released_;
  std::multiset<std::string> claimed_;
};

}  // namespace statecache::remote
