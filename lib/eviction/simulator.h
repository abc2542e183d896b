// Replays requests through the eviction policy, with no tensors. Plain values, and thread-safe functions.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "eviction/rank.h"

namespace statecache::eviction {

// Requests, each a path in one tree of blocks.
class Trace {
 public:
  static constexpr uint64_t kBlockTokens = 512;
  static constexpr size_t kMaxBlocks = 1 << 24;  // different ones

  struct Request {
    uint64_t tokens = 0;
    std::vector<uint32_t> blocks;
  };

  // An id names a block only among those that follow the same prefix. False if the request would pass
  // kMaxBlocks, and then it is left out.
  bool add(uint64_t tokens, std::span<const uint64_t> ids);
  // Gives back the memory that only add() needs. Another add() would build the index again.
  void free_index() { index_ = std::vector<uint32_t>(); }

  const std::vector<Request>& requests() const { return requests_; }
  // Well mixed, by a block's number.
  const std::vector<uint64_t>& keys() const { return keys_; }
  size_t id_count() const { return id_count_; }

 private:
  void grow_index(size_t blocks);
  uint32_t& slot_of(uint64_t key);

  std::vector<Request> requests_;
  std::vector<uint64_t> keys_;
  // Block numbers by key, with linear probing. A std::unordered_map takes five times the memory.
  std::vector<uint32_t> index_;
  size_t id_count_ = 0;
};

struct Score {
  uint64_t tokens = 0;
  uint64_t hit_tokens = 0;

  double rate() const {
    return tokens == 0 ? 0 : static_cast<double>(hit_tokens) / static_cast<double>(tokens);
  }
};

struct Replay {
  Score whole;
  Score second_half;  // of the requests, by when the store is warm
};

// The most of a trace's blocks that the daemon keeps in one file, however small their rows are.
constexpr uint64_t kMaxExtentTraceBlocks = 32;

// Each request is looked up and then put, as in the daemon. One that is larger than the store isn't put.
// Blocks share extents as they do there, up to that many.
Replay replay(const Trace& trace, uint64_t capacity_blocks, Policy policy,
              uint64_t max_extent_blocks = kMaxExtentTraceBlocks);
// Belady's rule, which knows the future and evicts what is needed last.
Replay replay_with_foresight(const Trace& trace, uint64_t capacity_blocks);

}  // namespace statecache::eviction
