// Tells what other sizes of disk would hit, by running the eviction policy on a sample of the keys, with no
// tensors. Not thread-safe.
//
// A prompt is cut into cells, and a cell's key decides whether it is sampled. Its chance grows with its size,
// so each sampled cell stands for about equally many bytes, and the memory doesn't depend on the capacity.
// The cells keep the ranks that the real store's policy gives, since that learns from misses too.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "eviction/ghost_counts.h"
#include "eviction/queue.h"

namespace statecache::eviction {

// Consecutive tokens of a prompt, or a keyed block.
struct Cell {
  uint64_t key = 0;  // well mixed
  uint32_t tokens = 0;
  uint32_t place = 0;      // of its rank
  bool is_asked = false;   // an engine wanted it
  bool is_stored = false;  // the real store has it now, so every other would get it too
};

struct Ghost {
  uint64_t key = 0;
  uint64_t bytes = 0;  // that it stands for
  int64_t used_us = 0;
  EvictionRank rank;
  uint8_t caches = 0;  // a bit for each that holds it

  template <class Archive>
  void serialize(Archive& archive) {
    archive(key, bytes, used_us, rank, caches);
  }
};

struct GhostState {
  uint64_t disk_bytes = 0;
  std::vector<Ghost> ghosts;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(disk_bytes, ghosts);
  }
};

class GhostCaches {
 public:
  // One lookup or put. It borrows the spans.
  struct Use {
    std::span<const Cell> cells;
    std::span<const EvictionRank> ranks;
    double nominal_token_bytes = 0;  // constant for a model, so that its sample is
    double token_bytes = 0;          // what its tokens really take on the disk
    int64_t now_us = 0;
    int64_t expired_us = 0;  // what was last used before this has expired
  };

  // Another disk size needs another sample, so the caches start empty again.
  void configure(uint64_t disk_bytes, uint64_t memory_bytes, Policy policy);
  void note(const Use& use, ReuseTracker& tracker);

  const GhostCounts& counts() const { return counts_; }
  // Until this nears what the real store holds, the caches know less than it does.
  uint64_t held_bytes() const { return caches_[kRealSize].bytes; }

  GhostState state() const;
  void restore(const GhostState& saved);

 private:
  struct Cache {
    Queue<Ghost> queue;
    uint64_t bytes = 0;
  };

  // Takes it out of the caches that it is in, and puts it into those of `changed`.
  void replace(Ghost& ghost, const Ghost& changed);
  void enqueue_all_but(std::vector<Ghost*> spared);
  bool is_overfull(size_t size) const;
  bool must_evict() const;
  void evict(ReuseTracker& tracker);

  uint64_t disk_bytes_ = 0;
  uint64_t memory_bytes_ = 0;
  Policy policy_ = Policy::Default;
  std::unordered_map<uint64_t, Ghost> ghosts_;  // the queues point to them
  std::array<Cache, kGhostSizes.size()> caches_;
  // Only an eviction needs the order, so a ghost stays out of the queues from its use until then.
  std::unordered_set<Ghost*> unqueued_;
  GhostCounts counts_;
};

}  // namespace statecache::eviction
