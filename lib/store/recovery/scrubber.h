// Checks block files against their checksums, and drops those that fail.
#pragma once

#include "store/recovery/index_loader.h"

namespace statecache::store {

// One pass over every file, shard by shard. It borrows everything. For one thread at a time.
class FileCheck {
 public:
  FileCheck(const DataDir& dir, const ExtentMap& map, Committer& committer, size_t first_shard = 0)
      : dir_(dir), map_(map), committer_(committer), next_shard_(first_shard) {}

  // Checks one more file. False at the end of the pass. After a failure, it goes on with the next file.
  Result<bool> next();
  void start_again() { next_shard_ = 0; }

  const Verified& verified() const { return verified_; }

 private:
  const DataDir& dir_;
  const ExtentMap& map_;
  Committer& committer_;
  size_t next_shard_;
  std::vector<ExtentPtr> queue_;
  Verified verified_;
};

// Spreads passes over the scrub interval, within the scrub rate, on a thread of its own. It borrows
// everything.
class Scrubber {
 public:
  Scrubber(const DataDir& dir, const SharedSettings& settings, const ExtentMap& map, Committer& committer,
           SharedCounters& counters, const std::atomic<bool>& is_stopping);

  // Once the index is loaded.
  void start();

 private:
  // Does the share of the time since the last call.
  void run();

  const SharedSettings& settings_;
  Committer& committer_;
  SharedCounters& counters_;
  const std::atomic<bool>& is_stopping_;
  // For its thread.
  FileCheck pass_;
  std::chrono::steady_clock::time_point last_run_ = std::chrono::steady_clock::now();
  double credit_bytes_ = 0;    // negative after a large file
  util::WorkerThread thread_;  // last, so that it ends first
};

}  // namespace statecache::store
