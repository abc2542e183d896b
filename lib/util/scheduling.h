// Hints to the kernel's scheduler.
#pragma once

namespace statecache::util {

// For a thread that does bulk work, before each job. It keeps its share of the processors, but a thread that
// wakes up gets one at once, and not at the end of a time slice. Linux before 6.12 ignores it.
void yield_to_short_work();

}  // namespace statecache::util
