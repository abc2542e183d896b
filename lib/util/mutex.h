// Locks that clang's -Wthread-safety can check. A thread holds one at a time, which a debug build asserts, so
// there is no lock order to keep.
#pragma once

#include <cassert>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <utility>

#ifdef __clang__
#define SC_THREAD_SAFETY(attribute) __attribute__((attribute))
#else
#define SC_THREAD_SAFETY(attribute)
#endif
#define SC_GUARDED_BY(mutex) SC_THREAD_SAFETY(guarded_by(mutex))
#define SC_REQUIRES(mutex) SC_THREAD_SAFETY(requires_capability(mutex))

namespace statecache::util {

class SC_THREAD_SAFETY(capability("mutex")) Mutex {
 private:
  friend class MutexLock;
  friend class CondVar;

  std::mutex mutex_;
};

class SC_THREAD_SAFETY(scoped_lockable) MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) SC_THREAD_SAFETY(acquire_capability(mutex)) : lock_(mutex.mutex_) {
    assert(!std::exchange(holds_a_lock, true) && "a thread may hold only one lock");
  }
  ~MutexLock() SC_THREAD_SAFETY(release_capability()) { assert(std::exchange(holds_a_lock, false)); }

 private:
  static inline thread_local bool holds_a_lock = false;  // kept only in a debug build

  std::lock_guard<std::mutex> lock_;
};

// A wait may end early, so call it in a loop.
class CondVar {
 public:
  using Clock = std::chrono::steady_clock;

  void wait(Mutex& mutex) SC_REQUIRES(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    condition_.wait(lock);
    lock.release();
  }
  // False once the deadline has passed.
  bool wait_until(Mutex& mutex, Clock::time_point deadline) SC_REQUIRES(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    const std::cv_status status = condition_.wait_until(lock, deadline);
    lock.release();
    return status == std::cv_status::no_timeout;
  }
  void notify_one() { condition_.notify_one(); }
  void notify_all() { condition_.notify_all(); }

 private:
  std::condition_variable condition_;
};

// A value with a lock of its own.
template <class T>
class Guarded {
 public:
  Guarded() = default;
  explicit Guarded(T value) : value_(std::move(value)) {}

  // `use` must be quick, and take no other lock.
  template <class Use>
  auto with(const Use& use) {
    const MutexLock lock(mutex_);
    return use(value_);
  }
  T get() const {
    const MutexLock lock(mutex_);
    return value_;
  }
  T exchange(T value) {
    const MutexLock lock(mutex_);
    return std::exchange(value_, std::move(value));
  }

 private:
  mutable Mutex mutex_;
  T value_ SC_GUARDED_BY(mutex_){};
};

// Wakes one sleeping thread. A signal that comes while it is awake ends its next sleep.
class Event {
 public:
  void signal() {
    {
      const MutexLock lock(mutex_);
      is_set_ = true;
    }
    set_.notify_one();
  }
  void wait_until(CondVar::Clock::time_point deadline) {
    const MutexLock lock(mutex_);
    while (!is_set_ && set_.wait_until(mutex_, deadline)) {
    }
    is_set_ = false;
  }

 private:
  Mutex mutex_;
  CondVar set_;
  bool is_set_ SC_GUARDED_BY(mutex_) = false;
};

}  // namespace statecache::util
