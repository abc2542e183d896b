// For hash tables only: these hashes identify nothing.
#pragma once

#include <cstddef>
#include <functional>

namespace statecache::model {

template <class... Parts>
size_t hash_of(const Parts&... parts) {
  constexpr auto kOddMultiplier = static_cast<size_t>(0x9E3779B97F4A7C15);
  size_t hash = 0;
  ((hash = (hash + std::hash<Parts>{}(parts) + 1) * kOddMultiplier), ...);
  return hash;
}

}  // namespace statecache::model
