// What the store holds, and what it has done since it was opened. Plain values.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "eviction/ghost_counts.h"
#include "store/encoding_counts.h"
#include "util/mutex.h"

namespace statecache::store {

// Of the extents that lookups can find.
struct Totals {
  uint64_t extents = 0;  // files of rows
  uint64_t blocks = 0;   // their nodes
  uint64_t windows = 0;
  uint64_t checkpoints = 0;
  uint64_t tokens = 0;
  uint64_t stored_bytes = 0;  // tensor payload, after quantization
  uint64_t raw_bytes = 0;     // and before
  uint64_t disk_bytes = 0;    // block files

  uint64_t files() const { return extents + windows + checkpoints; }

  Totals& operator+=(const Totals& other) {
    for (const auto field : fields()) {
      this->*field += other.*field;
    }
    return *this;
  }
  // No field goes below zero.
  Totals& operator-=(const Totals& other) {
    for (const auto field : fields()) {
      this->*field -= std::min(this->*field, other.*field);
    }
    return *this;
  }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(extents, blocks, windows, checkpoints, tokens, stored_bytes, raw_bytes, disk_bytes);
  }

 private:
  static constexpr std::array<uint64_t Totals::*, 8> fields() {
    return {&Totals::extents, &Totals::blocks,       &Totals::windows,   &Totals::checkpoints,
            &Totals::tokens,  &Totals::stored_bytes, &Totals::raw_bytes, &Totals::disk_bytes};
  }
};

struct Verified {
  uint64_t files = 0;
  uint64_t bytes = 0;
  uint64_t damaged_files = 0;
};

struct Removed {
  uint64_t files = 0;
  uint64_t disk_bytes = 0;

  Removed& operator+=(const Removed& other) {
    files += other.files;
    disk_bytes += other.disk_bytes;
    return *this;
  }
};

// Told how many bytes of how many are done.
using Progress = std::function<void(uint64_t done, uint64_t total)>;

struct Counters {
  uint64_t probes = 0;
  uint64_t lookups = 0;  // without probes, like the three below
  uint64_t hits = 0;
  uint64_t lookup_tokens = 0;  // the most that they could have found
  uint64_t hit_tokens = 0;
  uint64_t read_bytes = 0;  // as stored
  uint64_t puts = 0;
  uint64_t refused_puts = 0;  // for lack of space
  uint64_t put_raw_bytes = 0;
  uint64_t put_stored_bytes = 0;
  uint64_t exact_segments = 0;  // stored exact, because their type couldn't hold the values
  EncodingCounts encodings;
  uint64_t evicted_files = 0;
  uint64_t evicted_bytes = 0;
  uint64_t expired_files = 0;
  uint64_t damaged_files = 0;
  uint64_t merged_files = 0;
  uint64_t moved_bytes = 0;  // from memory to a disk, or between disks
  uint64_t expired_leases = 0;
  uint64_t disk_errors = 0;
  uint64_t index_rebuilds = 0;
  uint64_t scrubbed_bytes = 0;
  eviction::GhostCounts ghosts;
  uint64_t ghost_capacity_bytes = 0;  // the disk size that they are now counted for
  uint64_t ghost_bytes = 0;           // what the ghost cache of the store's own size holds now
};

// Thread-safe.
class SharedCounters : public util::Guarded<Counters> {
 public:
  void add(uint64_t Counters::*counter, uint64_t amount = 1) {
    with([&](Counters& counters) { counters.*counter += amount; });
  }
};

struct NamespaceStats {
  std::string name;
  uint64_t used_bytes = 0;  // all that counts against its quota
  uint64_t held_bytes = 0;
  std::optional<uint64_t> quota_bytes;
  uint64_t reserved_bytes = 0;
};

// A disk, or the memory tier.
struct VolumeStats {
  std::string path;
  bool is_memory = false;
  bool has_index = false;
  std::string state;
  std::string failure;  // empty if it has none
  uint64_t used_bytes = 0;
  uint64_t file_bytes = 0;  // the part of that in stored block files
  uint64_t capacity_bytes = 0;
  uint64_t free_bytes = 0;  // on its file system
};

struct Stats {
  Totals held;
  uint64_t capacity_bytes = 0;
  uint64_t used_bytes = 0;  // all that counts against the capacity
  uint64_t held_bytes = 0;  // what leases, pins and puts keep from eviction
  uint64_t pinned_bytes = 0;
  uint64_t unsynced_bytes = 0;
  uint64_t memory_only_bytes = 0;   // block files that are on no disk
  uint64_t disk_written_bytes = 0;  // block files, since the store was opened
  uint64_t free_bytes = 0;          // on the disks' file systems
  uint64_t min_free_bytes = 0;
  uint64_t manifests = 0;
  uint64_t leases = 0;
  uint64_t pins = 0;
  uint64_t retentions = 0;
  bool loading = false;       // the index is still being read, so nothing is evicted yet
  std::string write_failure;  // why puts are refused just now; empty if they aren't
  Counters counters;
  std::vector<VolumeStats> volumes;
  std::vector<NamespaceStats> namespaces;  // those in the settings
};

}  // namespace statecache::store
