// What puts made of their segments. A plain value.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "statecache/cache_type.h"

namespace statecache::store {

struct EncodingCounts {
  static constexpr size_t kExact = CacheQuantType::kCount;
  static constexpr size_t kPacked = kExact + 1;

  // By a CacheQuantType's number, then exact as given, then packed.
  std::array<uint64_t, kPacked + 1> segments{};
  std::array<uint64_t, kPacked + 1> stored_bytes{};
  // Relative RMS errors, of the segments under max_error or a transform.
  uint64_t measured_segments = 0;
  double error_sum = 0;
  double worst_error = 0;

  double mean_error() const {
    return error_sum / static_cast<double>(std::max<uint64_t>(1, measured_segments));
  }
  static std::string_view name(size_t index) {
    return index == kPacked  ? "packed"
           : index == kExact ? "exact"
                             : to_string(CacheQuantType(static_cast<CacheQuantType::Value>(index)));
  }

  void add(const EncodingCounts& other) {
    for (size_t i = 0; i <= kPacked; ++i) {
      segments[i] += other.segments[i];
      stored_bytes[i] += other.stored_bytes[i];
    }
    measured_segments += other.measured_segments;
    error_sum += other.error_sum;
    worst_error = std::max(worst_error, other.worst_error);
  }
};

}  // namespace statecache::store
