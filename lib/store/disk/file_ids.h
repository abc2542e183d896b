// Names for new block files. An id is the time in nanoseconds, or else above every earlier one, so none is
// used twice. Thread-safe.
#pragma once

#include <algorithm>
#include <atomic>

#include "util/clock.h"

namespace statecache::store {

class FileIds {
 public:
  // The first of `count` consecutive ids.
  uint64_t take(uint64_t count) {
    const uint64_t now_ns = util::now_us() * 1000;
    uint64_t last = last_;
    while (!last_.compare_exchange_weak(last, std::max(last + 1, now_ns) + count)) {
    }
    return std::max(last + 1, now_ns);
  }

  // For an id from before the start, since the clock may have been set back.
  void skip_to(uint64_t used) {
    uint64_t last = last_;
    while (last < used && !last_.compare_exchange_weak(last, used)) {
    }
  }

 private:
  std::atomic<uint64_t> last_ = 0;
};

}  // namespace statecache::store
