// Runs a user's command within limits. Safe to call from any thread.
#pragma once

#include <atomic>
#include <chrono>
#include <string>

#include "statecache/error.h"

namespace statecache::s3 {

// What it prints, run by /bin/sh with this process's environment and none of its descriptors. Its standard
// error is discarded, and errors never quote it, since either may hold a secret. At a limit, or once
// `stopping` is set, it is killed with all that it started.
Result<std::string> output_of(const std::string& command, uint64_t max_bytes, std::chrono::seconds timeout,
                              const std::atomic<bool>& stopping);

}  // namespace statecache::s3
