// A preloaded library that counts how often each mutex is taken, and for how long.
#include <dlfcn.h>
#include <pthread.h>

#include <chrono>
#include <cstdlib>

#include "bench/lock_counts.h"

namespace statecache::bench {
namespace {

// Empty until the library is initialized.
const std::span<LockCount> kCounts =
    map_lock_counts(std::getenv(kLockCountsVariable));  // NOLINT(concurrency-mt-unsafe)

int64_t now_ns() {
  return std::chrono::steady_clock::now().time_since_epoch().count();
}

// Null once its part of the table is full.
LockCount* count_of(const pthread_mutex_t* mutex) {
  const auto address = reinterpret_cast<uintptr_t>(mutex);
  for (size_t probe = 0; probe < 64 && !kCounts.empty(); ++probe) {
    LockCount& count = kCounts[((address * 0x9e3779b97f4a7c15 >> 40) + probe) % kCounts.size()];
    uintptr_t found = count.address;
    if ((found == 0 && count.address.compare_exchange_strong(found, address)) || found == address) {
      return &count;
    }
  }
  return nullptr;
}

int note_taken(int status, const pthread_mutex_t* mutex) {
  if (LockCount* count = count_of(mutex)) {
    ++count->taken;
    count->held_since_ns = now_ns();
  }
  return status;
}

void note_released(const pthread_mutex_t* mutex) {
  const int64_t now = now_ns();
  if (LockCount* count = count_of(mutex); count != nullptr && count->held_since_ns != 0) {
    count->held_ns += now - count->held_since_ns;
    count->held_since_ns = 0;
  }
}

}  // namespace
}  // namespace statecache::bench

using statecache::bench::note_released;
using statecache::bench::note_taken;

#define REAL(name) static const auto kReal = reinterpret_cast<decltype(&(name))>(::dlsym(RTLD_NEXT, #name))

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's names are reserved
#pragma GCC visibility push(default)
extern "C" {

int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  REAL(pthread_mutex_lock);
  return note_taken(kReal(mutex), mutex);
}

int pthread_mutex_unlock(pthread_mutex_t* mutex) noexcept {
  REAL(pthread_mutex_unlock);
  note_released(mutex);
  return kReal(mutex);
}

int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
  REAL(pthread_cond_wait);
  note_released(mutex);
  return note_taken(kReal(condition, mutex), mutex);
}

int pthread_cond_timedwait(pthread_cond_t* condition, pthread_mutex_t* mutex, const timespec* time) {
  REAL(pthread_cond_timedwait);
  note_released(mutex);
  return note_taken(kReal(condition, mutex, time), mutex);
}

int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                           const timespec* time) {
  REAL(pthread_cond_clockwait);
  note_released(mutex);
  return note_taken(kReal(condition, mutex, clock, time), mutex);
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
