#include "util/scheduling.h"

#include <linux/sched/types.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <utility>

namespace statecache::util {

// A task preempts one whose slice is longer than its own, and the default is at most 3 ms.
void yield_to_short_work() {
  constexpr __u64 kSliceNanoseconds = 10'000'000;
  thread_local bool is_done = false;
  sched_attr attributes{};
  if (!std::exchange(is_done, true) &&
      ::syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) == 0) {
    attributes.sched_runtime = kSliceNanoseconds;
    ::syscall(SYS_sched_setattr, 0, &attributes, 0);
  }
}

}  // namespace statecache::util
