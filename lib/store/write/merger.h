// Merges the small extents that a hit went through, on a thread of its own. A chat that stores a few tokens a
// turn leaves hundreds of files with tiny segments, which are slow to read. Thread-safe.
#pragma once

#include "store/read/lease_table.h"
#include "store/write/extent_copier.h"

namespace statecache::store {

// The runs of a hit's extents that are worth merging, within `extent_bytes` a file or else within one block.
std::vector<std::vector<ExtentPtr>> choose_merges(const LeasePart& hit, uint64_t extent_bytes,
                                                  uint64_t block_bytes);

class Merger {
 public:
  // It borrows them all.
  Merger(const SharedSettings& settings, const NodeLoader& loader, ExtentCopier& copier,
         SharedCounters& counters)
      : settings_(settings), loader_(loader), copier_(copier), counters_(counters) {}
  ~Merger() { is_stopping_ = true; }

  // Never waits. It drops what it has no room for, which a later hit will offer again.
  void consider(const Lease& lease);

 private:
  void merge(const std::vector<ExtentPtr>& extents);

  const SharedSettings& settings_;
  const NodeLoader& loader_;
  ExtentCopier& copier_;
  SharedCounters& counters_;
  std::atomic<bool> is_stopping_ = false;
  util::Guarded<std::set<const Extent*>> queued_;  // the first extent of each run
  util::WorkerThread thread_;                      // last, so that it ends first
};

}  // namespace statecache::store
