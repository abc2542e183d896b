// Recorded requests, for the simulator. A plain value.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace statecache::eviction {

// Requests, each a path in one tree of blocks. In Mooncake's traces a block has kBlockTokens. In the daemon's
// own it has at most kFineBlockTokens, and also ends wherever a prompt ends or parts from another.
class Trace {
 public:
  static constexpr uint64_t kBlockTokens = 512;
  static constexpr uint64_t kFineBlockTokens = 256;
  static constexpr size_t kMaxBlocks = 1 << 24;  // different ones

  enum class Kind : uint8_t { LookupAndPut, Lookup, Put };

  struct Request {
    uint64_t tokens = 0;  // the most that a lookup can hit
    double seconds = 0;   // when it came
    Kind kind = Kind::LookupAndPut;
    uint32_t align = 1;
    // The space of the model's fixed state, in tokens. With any, a hit ends where a put did.
    uint32_t checkpoint_space = 0;
    std::vector<uint32_t> blocks;
  };

  struct Size {
    uint32_t tokens = kBlockTokens;
    uint32_t space = kBlockTokens;  // in tokens of the trace's average model
  };

  // It fills in the request's blocks. An id names a block only among those that follow the same prefix.
  // Either all requests have a size for each id, or none has any. False if the request would pass kMaxBlocks,
  // and then it is left out.
  bool add(Request request, std::span<const uint64_t> ids, std::span<const Size> sizes = {});
  // Gives back the memory that only add() needs. Another add() would build the index again.
  void free_index() { index_ = std::vector<uint32_t>(); }

  const std::vector<Request>& requests() const { return requests_; }
  // Well mixed, by a block's number.
  const std::vector<uint64_t>& keys() const { return keys_; }
  size_t id_count() const { return id_count_; }
  Size size_of(uint32_t block) const { return sizes_.empty() ? Size() : sizes_[block]; }
  uint64_t block_tokens() const { return sizes_.empty() ? kBlockTokens : kFineBlockTokens; }
  size_t lookup_count() const { return lookup_count_; }

  double token_bytes = 0;  // what the average token took on the disk; 0 if the trace doesn't say

 private:
  void grow_index(size_t blocks);
  uint32_t& slot_of(uint64_t key);

  std::vector<Request> requests_;
  std::vector<uint64_t> keys_;
  // Block numbers by key, with linear probing. A std::unordered_map takes five times the memory.
  std::vector<uint32_t> index_;
  std::vector<Size> sizes_;
  size_t id_count_ = 0;
  size_t lookup_count_ = 0;
};

}  // namespace statecache::eviction
