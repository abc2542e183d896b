// The wall clock. Safe to call from any thread.
#pragma once

#include <chrono>
#include <cstdint>

namespace statecache::util {

// Microseconds since 1970.
inline int64_t now_us() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
}

}  // namespace statecache::util
