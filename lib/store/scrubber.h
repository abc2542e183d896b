// Checks block files against their checksums, and drops those that fail.
#pragma once

#include <deque>

#include "store/core.h"

namespace statecache::store {

// One pass over every file, in the index's order. For one thread at a time.
class FileCheck {
 public:
  explicit FileCheck(Core& core, std::optional<Digest> after = {}) : core_(core), pages_(core.index, after) {}

  // Checks one more file. False at the end of the pass. After a failure, it goes on with the next file.
  Result<bool> next();

  const Verified& verified() const { return verified_; }

 private:
  Core& core_;
  GroupPages pages_;
  std::deque<EntryRecord> queue_;
  Verified verified_;
};

// Spreads passes over the scrub interval, within the scrub rate. For one thread at a time.
class Scrubber {
 public:
  explicit Scrubber(Core& core);

  // Does the share of the time since the last call.
  void run();

 private:
  Core& core_;
  std::optional<FileCheck> pass_;
  std::chrono::steady_clock::time_point last_run_ = std::chrono::steady_clock::now();
  double credit_bytes_ = 0;  // negative after a large file
};

}  // namespace statecache::store
