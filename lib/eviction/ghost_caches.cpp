#include "eviction/ghost_caches.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

namespace statecache::eviction {
namespace {

constexpr uint64_t kGhostsPerDisk = 2048;
constexpr uint64_t kMinGhostBytes = 8 << 10;  // keeps their file a small part of a small store
constexpr size_t kMaxGhosts = 1 << 15;        // for rows that take far less than their nominal size
constexpr uint8_t kAllCaches = (1U << kGhostSizes.size()) - 1;

bool is_in(const Ghost& ghost, size_t size) {
  return (ghost.caches & (1U << size)) != 0;
}

}  // namespace

void GhostCaches::configure(uint64_t disk_bytes, uint64_t memory_bytes, Policy policy) {
  if (std::exchange(disk_bytes_, disk_bytes) != disk_bytes) {
    caches_ = {};
    ghosts_.clear();
  }
  memory_bytes_ = memory_bytes;
  policy_ = policy;
}

void GhostCaches::replace(Ghost& ghost, const Ghost& changed) {
  for (size_t size = 0; size < caches_.size(); ++size) {
    if (is_in(ghost, size)) {
      caches_[size].queue.erase(ghost, ghost.rank, ghost.used_us);
      caches_[size].bytes -= ghost.bytes;
    }
    if (is_in(changed, size)) {
      caches_[size].queue.insert(ghost, changed.rank, changed.used_us);
      caches_[size].bytes += changed.bytes;
    }
  }
  ghost = changed;
  if (changed.caches == 0) {
    ghosts_.erase(changed.key);
  }
}

void GhostCaches::evict(size_t size, ReuseTracker& tracker) {
  Cache& cache = caches_[size];
  const double capacity =
      kGhostSizes[size] * static_cast<double>(disk_bytes_) + static_cast<double>(memory_bytes_);
  while (static_cast<double>(cache.bytes) > capacity) {
    Ghost* next = cache.queue.next(policy_, tracker);
    if (next == nullptr) {
      return;
    }
    Ghost& victim = *next;
    cache.queue.erase(victim, victim.rank, victim.used_us);
    cache.bytes -= victim.bytes;
    victim.caches &= ~(1U << size);
    if (victim.caches == 0) {
      ghosts_.erase(uint64_t{victim.key});
    }
  }
}

void GhostCaches::note(const Use& use, ReuseTracker& tracker) {
  const auto ghost_bytes = static_cast<double>(std::max(disk_bytes_ / kGhostsPerDisk, kMinGhostBytes));
  // A prompt's start counts as used last, so that its tail goes first.
  int64_t used_us = use.now_us;
  std::set<Ghost*> stored;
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
      stored.insert(&ghost);
    }
    replace(ghost, changed);
  }
  // A real store makes room for all of a request, however little it is worth.
  for (size_t size = 0; size < caches_.size(); ++size) {
    for (Ghost* ghost : stored) {
      caches_[size].queue.erase(*ghost, ghost->rank, ghost->used_us);
    }
    evict(size, tracker);
    for (Ghost* ghost : stored) {
      caches_[size].queue.insert(*ghost, ghost->rank, ghost->used_us);
    }
  }
  for (size_t size = 0; size < caches_.size(); ++size) {
    evict(size, tracker);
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
  }
}

}  // namespace statecache::eviction
