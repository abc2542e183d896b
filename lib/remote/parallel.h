#pragma once

#include <functional>

#include "statecache/error.h"

namespace statecache::remote {

constexpr size_t kSweepWidth = 16;  // requests at a time, of a clear, an eviction or `gc`

// Calls `work` for 0 to count - 1, started in that order, on up to `width` threads, of which the caller's is
// one. After a failure no more are started, and the first one is the result.
Status in_parallel(size_t count, size_t width, const std::function<Status(size_t)>& work);

// An exception becomes an error, since one that left a thread would end the daemon.
Status without_exceptions(const std::function<Status()>& work);

}  // namespace statecache::remote
