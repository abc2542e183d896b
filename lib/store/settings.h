// What an operator can change while the store runs. A plain value.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace statecache::store {

// An empty store's directories and index take about half of this.
constexpr uint64_t kMinCapacityBytes = 1 << 20;

struct Settings {
  // Bounds block files, those still leased after removal, puts in flight and the index.
  uint64_t capacity_bytes = uint64_t{16} << 30;
  // The store doesn't grow while the file system has less than this free. Nothing: 5% of it, at most 1 GiB.
  std::optional<uint64_t> min_free_bytes;
  // What nobody has used for this long is removed. Zero: never.
  std::chrono::milliseconds time_to_live{0};
  // The share of the capacity that pins may hold.
  double max_pinned_share = 0.5;
  std::chrono::milliseconds sync_interval{1000};

  bool operator==(const Settings&) const = default;
};

}  // namespace statecache::store
