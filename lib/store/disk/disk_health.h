// Whether the disk takes writes. After a failed write of the index or a failed sync, puts are refused until
// Maintenance has seen one succeed. Thread-safe.
#pragma once

#include "store/stats.h"
#include "util/fail.h"
#include "util/log.h"

namespace statecache::store {

class DiskHealth {
 public:
  explicit DiskHealth(SharedCounters& counters) : counters_(counters) {}

  // Empty while puts are taken.
  std::string failure() const { return failure_.get(); }
  Status check_writable() const {
    if (const std::string cause = failure(); !cause.empty()) {
      return util::fail(ErrorCode::Io, "the store takes no puts just now: {}", cause);
    }
    return {};
  }

  void note_failure(const Error& cause) {
    counters_.add(&Counters::disk_errors);
    const bool is_first = failure_.with([&](std::string& failure) {
      const bool was_healthy = failure.empty();
      failure = was_healthy ? cause.message : failure;
      return was_healthy;
    });
    if (is_first) {
      log::error("refusing puts until the disk takes writes again: {}", cause.message);
    }
  }
  void note_recovery() {
    log::info("the disk takes writes again");
    failure_.exchange({});
  }

 private:
  SharedCounters& counters_;
  util::Guarded<std::string> failure_;
};

}  // namespace statecache::store
