// Recorded requests, for the simulator. A plain value.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace statecache::eviction {

// Requests, each a path in one tree of blocks.
class Trace {
 public:
  static constexpr uint64_t kBlockTokens = 512;
  static constexpr size_t kMaxBlocks = 1 << 24;  // different ones

  struct Request {
    uint64_t tokens = 0;
    double seconds = 0;  // when it came
    std::vector<uint32_t> blocks;
  };

  // An id names a block only among those that follow the same prefix. False if the request would pass
  // kMaxBlocks, and then it is left out.
  bool add(uint64_t tokens, std::span<const uint64_t> ids, double seconds = 0);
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

}  // namespace statecache::eviction
