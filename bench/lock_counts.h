// What the library in lock_counter.cpp records of a process's mutexes, in a file that both sides map.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <span>

namespace statecache::bench {

constexpr const char* kLockCountsVariable = "STATECACHE_LOCK_COUNTS";
constexpr size_t kMaxCountedLocks = 1 << 16;

// The mutex itself guards all but `address`.
struct LockCount {
  std::atomic<uintptr_t> address;
  uint64_t taken;
  int64_t held_ns;
  int64_t held_since_ns;
};

// It creates the file if it must, and stays mapped. Empty after a failure.
inline std::span<LockCount> map_lock_counts(const char* path) {
  constexpr size_t kBytes = kMaxCountedLocks * sizeof(LockCount);
  const int fd = ::open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (fd < 0 || ::ftruncate(fd, kBytes) != 0) {
    return {};
  }
  void* memory = ::mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  ::close(fd);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the system's macro
  return {static_cast<LockCount*>(memory), memory == MAP_FAILED ? 0 : kMaxCountedLocks};
}

}  // namespace statecache::bench
