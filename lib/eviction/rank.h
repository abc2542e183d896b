// What the eviction policy knows of a block's last use. Plain values.
#pragma once

#include <cstdint>

namespace statecache::eviction {

enum class Policy : uint8_t {
  Default,  // keeps what is likeliest to be used soon, as learned from the traffic
  Lru,
};

// Blocks that were used in a like way, and are expected to be used again in a like way.
using AccessClass = uint8_t;
constexpr uint32_t kAccessClasses = 64;

// Blocks that share a file are evicted together, so a file is at most this small a part of the store.
constexpr uint64_t kExtentsPerStore = 8192;
constexpr uint64_t kMaxExtentBytes = 32 << 20;

constexpr uint8_t kMaxDiscountLog2 = 3;

struct EvictionRank {
  uint64_t tick = 0;  // the policy's clock counts requests, so idle time and downtime age nothing
  AccessClass access_class = 0;
  uint8_t discount_log2 = 0;  // it counts for less where a hit saves less work for each byte

  template <class Archive>
  void serialize(Archive& archive) {
    archive(tick, access_class, discount_log2);
  }
};

}  // namespace statecache::eviction
