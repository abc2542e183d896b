#include "eviction/ghost_caches.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace statecache::eviction {
namespace {

constexpr uint64_t kGhostsPerDisk = 2048;
constexpr uint64_t kMinGhostBytes = 8 << 10;  // keeps their file a small part of a small store
constexpr size_t kMaxGhosts = 1 << 15;        // for rows that take far less than their nominal size
constexpr size_t kMaxUnqueued = 1024;         // bounds the work that one request can be left with
constexpr uint8_t kAllCaches = (1U << kGhostSizes.size()) - 1;

bool is_in(const Ghost& ghost, size_t size) {
  return (ghost.caches & (1U << size)) != 0;
}

}  // namespace

void GhostCaches::configure(uint64_t disk_bytes, uint64_t memory_bytes, Policy policy) {
  if (std::exchange(disk_bytes_, disk_bytes) != disk_bytes) {
    caches_ = {};
    unqueued_.clear();
    ghosts_.clear();
  }
  memory_bytes_ = memory_bytes;
  policy_ = policy;
}

void GhostCaches::replace(Ghost& ghost, const Ghost& changed) {
  const bool was_queued = unqueued_.insert(&ghost).second;
  for (size_t size = 0; size < caches_.size(); ++size) {
    if (is_in(ghost, size)) {
      caches_[size].bytes -= ghost.bytes;
      if (was_queued) {
        caches_[size].queue.erase(ghost, ghost.rank, ghost.used_us);
      }
    }
    if (is_in(changed, size)) {
      caches_[size].bytes += changed.bytes;
    }
  }
  ghost = changed;
  if (changed.caches == 0) {
    unqueued_.erase(&ghost);
    ghosts_.erase(changed.key);
  }
}

bool GhostCaches::is_overfull(size_t size) const {
  return static_cast<double>(caches_[size].bytes) >
         kGhostSizes[size] * static_cast<double>(disk_bytes_) + static_cast<double>(memory_bytes_);
}

void GhostCaches::enqueue_all_but(std::vector<Ghost*> spared) {
  std::ranges::sort(spared);
  std::erase_if(unqueued_, [&](Ghost* ghost) {
    if (std::ranges::binary_search(spared, ghost)) {
      return false;
    }
    for (size_t size = 0; size < caches_.size(); ++size) {
      if (is_in(*ghost, size)) {
        caches_[size].queue.insert(*ghost, ghost->rank, ghost->used_us);
      }
    }
    return true;
  });
}

void GhostCaches::evict(ReuseTracker& tracker) {
  for (size_t size = 0; size < caches_.size(); ++size) {
    Cache& cache = caches_[size];
    while (Ghost* victim = is_overfull(size) ? cache.queue.next(policy_, tracker) : nullptr) {
      cache.queue.erase(*victim, victim->rank, victim->used_us);
      cache.bytes -= victim->bytes;
      victim->caches &= ~(1U << size);
      if (victim->caches == 0) {
        ghosts_.erase(uint64_t{victim->key});
      }
    }
  }
}

bool GhostCaches::must_evict() const {
  for (size_t size = 0; size < caches_.size(); ++size) {
    if (is_overfull(size)) {
      return true;
    }
  }
  return false;
}

void GhostCaches::note(const Use& use, ReuseTracker& tracker) {
  const auto ghost_bytes = static_cast<double>(std::max(disk_bytes_ / kGhostsPerDisk, kMinGhostBytes));
  // A prompt's start counts as used last, so that its tail goes first.
  int64_t used_us = use.now_us;
  std::vector<Ghost*> stored;
  for (const Cell& cell : use.cells) {
    counts_.lookup_tokens += cell.is_asked ? cell.tokens : 0;
    const double chance = std::min(cell.tokens * use.nominal_token_bytes / ghost_bytes, 1.0);
    if (static_cast<double>(cell.key >> 11U) * 0x1p-53 >= chance) {
      continue;
    }
    const double tokens = cell.tokens / chance;
    Ghost& ghost = ghosts_[cell.key];
    Ghost changed{cell.key, ghost.bytes, used_us--, use.ranks[cell.place],
                  ghost.used_us < use.expired_us ? uint8_t{0} : ghost.caches};
    for (size_t size = 0; size < caches_.size(); ++size) {
      counts_.hit_tokens[size] += cell.is_asked && is_in(changed, size) ? std::llround(tokens) : 0;
    }
    if (cell.is_stored && (ghost.caches != 0 || ghosts_.size() <= kMaxGhosts)) {
      changed.bytes = std::llround(tokens * use.token_bytes);
      changed.caches = kAllCaches;
      stored.push_back(&ghost);
    }
    replace(ghost, changed);
  }
  // A real store makes room for all of a request, however little it is worth.
  if (must_evict() || unqueued_.size() > kMaxUnqueued) {
    enqueue_all_but(std::move(stored));
    evict(tracker);
  }
  if (must_evict()) {
    enqueue_all_but({});
    evict(tracker);
  }
}

GhostState GhostCaches::state() const {
  GhostState saved{disk_bytes_};
  for (const auto& [key, ghost] : ghosts_) {
    saved.ghosts.push_back(ghost);
  }
  return saved;
}

void GhostCaches::restore(const GhostState& saved) {
  if (saved.disk_bytes == disk_bytes_) {
    for (const Ghost& ghost : saved.ghosts) {
      replace(ghosts_[ghost.key], ghost);
    }
    enqueue_all_but({});
  }
}

}  // namespace statecache::eviction
