// Replays requests through the eviction policy, with no tensors. Plain values, and thread-safe functions.
#pragma once

#include <cstdint>

#include "eviction/rank.h"
#include "eviction/trace.h"

namespace statecache::eviction {

struct Score {
  uint64_t tokens = 0;
  uint64_t hit_tokens = 0;

  double rate() const {
    return tokens == 0 ? 0 : static_cast<double>(hit_tokens) / static_cast<double>(tokens);
  }
};

struct Replay {
  Score whole;
  Score second_half;            // of the requests, by when the store is warm
  uint64_t written_blocks = 0;  // to the disk
};

// The most of a trace's blocks that the daemon keeps in one file, however small their rows are.
constexpr uint64_t kMaxExtentTraceBlocks = 32;

// In blocks of a trace.
struct Hardware {
  uint64_t disk_blocks = 0;
  uint64_t memory_blocks = 0;
  uint64_t daily_write_blocks = 0;  // zero: no limit
  uint64_t max_extent_blocks = kMaxExtentTraceBlocks;
  uint64_t disk_tokens = 0;  // beyond its whole blocks

  auto operator<=>(const Hardware&) const = default;
};

// Each request is looked up, put, or both, as in the daemon. One that is larger than the store isn't put.
// Blocks share extents as they do there.
Replay replay(const Trace& trace, const Hardware& hardware, Policy policy);

// Belady's rule, which knows the future and evicts what is needed last. Memory counts as more disk.
Replay replay_with_foresight(const Trace& trace, const Hardware& hardware);

}  // namespace statecache::eviction
