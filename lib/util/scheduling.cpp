#include "util/scheduling.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <utility>

namespace statecache::util {
namespace {

// The kernel's sched_attr. Its header can't be used beside the C library's.
struct SchedulingAttributes {
  uint32_t size = 0;
  uint32_t policy = 0;
  uint64_t flags = 0;
  int32_t nice = 0;
  uint32_t priority = 0;
  uint64_t runtime_ns = 0;
  uint64_t deadline_ns = 0;
  uint64_t period_ns = 0;
};

}  // namespace

// A task preempts one whose slice is longer than its own, and the default is at most 3 ms.
void yield_to_short_work() {
  constexpr uint64_t kSliceNanoseconds = 10'000'000;
  thread_local bool is_done = false;
  SchedulingAttributes attributes;
  if (!std::exchange(is_done, true) &&
      ::syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) == 0) {
    attributes.runtime_ns = kSliceNanoseconds;
    ::syscall(SYS_sched_setattr, 0, &attributes, 0);
  }
}

}  // namespace statecache::util
