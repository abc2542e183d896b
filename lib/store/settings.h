// What an operator can change while the store runs. A plain value.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "eviction/rank.h"

namespace statecache::store {

// An empty store's directories and index take about half of this.
constexpr uint64_t kMinCapacityBytes = 1 << 20;

// One namespace's part of the capacity. Its block files and its puts in flight count.
struct Quota {
  std::optional<uint64_t> quota_bytes;  // beyond it, the namespace evicts its own entries
  uint64_t reserved_bytes = 0;          // set aside for it

  bool operator==(const Quota&) const = default;
};
using Quotas = std::map<std::string, Quota, std::less<>>;

struct Settings {
  // Bounds block files, those still leased after removal, puts in flight and the index.
  uint64_t capacity_bytes = uint64_t{16} << 30;
  // The store doesn't grow while the file system has less than this free. Nothing: 5% of it, at most 1 GiB.
  std::optional<uint64_t> min_free_bytes;
  eviction::Policy eviction = eviction::Policy::Default;
  // What nobody has used for this long is removed. Zero: never.
  std::chrono::milliseconds time_to_live{0};
  // The share of the capacity that pins may hold.
  double max_pinned_share = 0.5;
  std::chrono::milliseconds sync_interval{1000};
  // Every file's checksums are checked once in this time, unless that takes more than the rate. Zero: never.
  std::chrono::milliseconds scrub_interval = std::chrono::hours(24);
  uint64_t scrub_rate_bytes = 32 << 20;  // a second
  // With any, callers are tenants: none is told a figure of the whole store, or can use up a limit.
  Quotas namespaces;

  bool operator==(const Settings&) const = default;
};

inline uint64_t max_pinned_bytes(const Settings& settings) {
  return static_cast<uint64_t>(static_cast<double>(settings.capacity_bytes) * settings.max_pinned_share);
}

}  // namespace statecache::store
