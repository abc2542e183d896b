// What an operator can change while the store runs.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "eviction/rank.h"
#include "util/mutex.h"

namespace statecache::store {

// An empty store's directories and index take about half of this.
constexpr uint64_t kMinCapacityBytes = 1 << 20;
using eviction::kMaxExtentBytes;

// Its block files and its puts in flight count against its part of the capacity.
struct NamespaceSettings {
  std::optional<uint64_t> quota_bytes;                    // beyond it, the namespace evicts its own extents
  uint64_t reserved_bytes = 0;                            // set aside for it
  std::optional<std::chrono::milliseconds> time_to_live;  // in place of the store's

  bool operator==(const NamespaceSettings&) const = default;
};

constexpr size_t kMaxDisks = 32;

// Where a store lies. A plain value.
struct Directories {
  std::vector<std::string> disks;
  std::string memory = "/dev/shm";  // the memory tier is a directory within it
};

// A plain value.
struct Settings {
  // Bounds block files, those still leased after removal, puts in flight and the index.
  uint64_t capacity_bytes = uint64_t{16} << 30;
  // Each disk's part of that. Empty: equal parts.
  std::vector<uint64_t> disk_bytes;
  // The memory tier, in which puts land. Zero for none; whether there is one is fixed when the store opens.
  uint64_t memory_bytes = 0;
  // How long a store that closes may take to write the memory tier to the disks.
  std::chrono::milliseconds memory_save_time = std::chrono::seconds(20);
  // The block files that the disks may take in a day. Zero: any amount.
  uint64_t daily_write_bytes = 0;
  // Whether exact bf16 is packed.
  bool packs = true;
  // The store doesn't grow while the file system has less than this free. Nothing: 5% of it, at most 1 GiB.
  std::optional<uint64_t> min_free_bytes;
  // The most that blocks may take together in one file. Nothing: see extent_bytes().
  std::optional<uint64_t> extent_bytes;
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
  std::map<std::string, NamespaceSettings, std::less<>> namespaces;

  bool operator==(const Settings&) const = default;
};

// The current settings, which are replaced whole.
using SharedSettings = util::Guarded<std::shared_ptr<const Settings>>;

// Zero for never.
inline std::chrono::milliseconds time_to_live_in(const Settings& settings, std::string_view namespace_name) {
  const auto own = settings.namespaces.find(namespace_name);
  return own == settings.namespaces.end() ? settings.time_to_live
                                          : own->second.time_to_live.value_or(settings.time_to_live);
}

inline uint64_t max_pinned_bytes(const Settings& settings) {
  return static_cast<uint64_t>(static_cast<double>(settings.capacity_bytes) * settings.max_pinned_share);
}

// Retentions come from clients, so a namespace's may hold half of what pins may, of its own space.
inline uint64_t max_retained_bytes(const Settings& settings, std::string_view namespace_name) {
  uint64_t space = settings.capacity_bytes;
  if (const auto own = settings.namespaces.find(namespace_name); own != settings.namespaces.end()) {
    const uint64_t equal_part = std::max(own->second.reserved_bytes, space / settings.namespaces.size());
    space = std::min(space, own->second.quota_bytes.value_or(equal_part));
  }
  return static_cast<uint64_t>(static_cast<double>(space) * settings.max_pinned_share / 2);
}

// An extent is evicted and expires as a whole. So it is a small part of the space that a namespace may use,
// and under a time to live it is one block: otherwise a shared opening would keep a private ending alive.
inline uint64_t extent_bytes(const Settings& settings, std::string_view namespace_name) {
  uint64_t space = settings.capacity_bytes;
  if (const auto own = settings.namespaces.find(namespace_name); own != settings.namespaces.end()) {
    space = std::min(space, own->second.quota_bytes.value_or(space));
  }
  uint64_t automatic =
      time_to_live_in(settings, namespace_name).count() > 0 ? 0 : space / eviction::kExtentsPerStore;
  if (settings.memory_bytes > 0) {
    automatic = std::min(automatic, settings.memory_bytes / eviction::kExtentsPerMemoryTier);
  }
  return std::min(settings.extent_bytes.value_or(automatic), kMaxExtentBytes);
}

// Whether a namespace that has `own` of something may have no more, while all have `total`. Each keeps an
// equal part of the limit however much the others took first, so the total stays below twice the limit.
inline bool is_at_limit(const Settings& settings, uint64_t own, uint64_t total, uint64_t limit) {
  return total >= limit && (settings.namespaces.empty() || own >= limit / settings.namespaces.size());
}

}  // namespace statecache::store
