// What the ghost caches have counted. A plain value.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace statecache::eviction {

// The disks that are simulated, as multiples of the real one.
constexpr std::array kGhostSizes = {0.5, 1.0, 2.0, 4.0};
constexpr size_t kRealSize = 1;  // its place among those

struct GhostCounts {
  uint64_t lookup_tokens = 0;
  // All come from one sample, so their differences are more exact than the values themselves.
  std::array<uint64_t, kGhostSizes.size()> hit_tokens{};

  template <class Archive>
  void serialize(Archive& archive) {
    archive(lookup_tokens, hit_tokens);
  }
};

}  // namespace statecache::eviction
