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
// A class is a kind of use, plus kKindsOfUse times a pace: 0 for none, or how slowly its conversation goes.
constexpr uint32_t kKindsOfUse = 32;
constexpr uint32_t kPaces = 8;
constexpr uint32_t kAccessClasses = kKindsOfUse * kPaces;

// Whether many requests have used the block, as with a system prompt or a popular document.
constexpr bool is_widely_shared(AccessClass access_class) {
  return access_class % kKindsOfUse == 3 || access_class % kKindsOfUse == 4;
}

// Blocks that share a file are evicted together, so a file is at most this small a part of the store.
constexpr uint64_t kExtentsPerStore = 8192;
constexpr uint64_t kExtentsPerMemoryTier = 256;
constexpr uint64_t kMaxExtentBytes = 32 << 20;

// This part of the memory tier is kept free, so that a put seldom waits for a write to the disk.
constexpr uint64_t kMemoryHeadroomDivisor = 16;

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
