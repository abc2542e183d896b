#include "eviction/simulator.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "eviction/queue.h"
#include "util/checksum.h"

namespace statecache::eviction {
namespace {

// A slot of the index has a block's number in its low bits, and above them enough of the key that a search
// seldom has to look at another block's.
constexpr uint32_t kNumberMask = Trace::kMaxBlocks - 1;
constexpr uint32_t kFreeSlot = 0;

uint32_t tag_of(uint64_t key) {
  return (static_cast<uint32_t>(key >> 32U) | 1U << 31U) & ~kNumberMask;
}

// Consecutive blocks of one request, which are evicted together.
struct Extent {
  Extent* parent = nullptr;
  std::span<const uint32_t> blocks;
  EvictionRank rank;
  int64_t time = 0;
  uint32_t children = 0;
  bool is_held = false;
  bool is_queued = false;
};

class Store {
 public:
  Store(const Trace& trace, uint64_t capacity, uint64_t extent_blocks, Policy policy)
      : trace_(trace),
        capacity_(capacity),
        extent_blocks_(extent_blocks),
        policy_(policy),
        extents_(trace.keys().size()),
        extent_of_(trace.keys().size()) {}

  // time_of(request, block) gives the order in which LRU evicts.
  template <class TimeOf>
  Replay replay(const TimeOf& time_of) {
    Replay replay;
    const std::vector<Trace::Request>& requests = trace_.requests();
    for (size_t number = 0; number < requests.size(); ++number) {
      const uint64_t tokens = requests[number].tokens;
      const size_t found = serve(requests[number], [&](size_t block) { return time_of(number, block); });
      const uint64_t hit_tokens = std::min(tokens, found * Trace::kBlockTokens);
      replay.whole = {replay.whole.tokens + tokens, replay.whole.hit_tokens + hit_tokens};
      if (number >= requests.size() / 2) {
        replay.second_half = {replay.second_half.tokens + tokens, replay.second_half.hit_tokens + hit_tokens};
      }
    }
    return replay;
  }

 private:
  // Returns the number of blocks that hit.
  template <class TimeOf>
  size_t serve(const Trace::Request& request, const TimeOf& time_of) {
    std::span<const uint32_t> blocks = request.blocks;
    std::vector<uint64_t> keys;
    for (const uint32_t block : blocks) {
      keys.push_back(trace_.keys()[block]);
    }
    const size_t found =
        std::ranges::find(blocks, nullptr, [&](uint32_t block) { return extent_of_[block]; }) -
        blocks.begin();
    tracker_.fit(stored_, ReuseTracker::kUsualHistory);
    const Request seen{keys, found, request.tokens % Trace::kBlockTokens != 0};
    std::vector<EvictionRank> ranks = tracker_.note_lookup(seen);
    uint64_t held_blocks = 0;
    for (const uint32_t block : blocks.first(found)) {
      if (Extent& extent = *extent_of_[block]; !std::exchange(extent.is_held, true)) {
        held_blocks += extent.blocks.size();
        update(extent);
      }
    }
    if (held_blocks + blocks.size() - found > capacity_) {
      blocks = blocks.first(found);
    }
    while (stored_ + blocks.size() - found > capacity_) {
      evict(*queue_.next(policy_, tracker_));
    }
    if (blocks.size() > found) {
      ranks = tracker_.note_put(seen);
      store(blocks, found);
    }
    // An extent takes the rank of the last full block that the request has of it, if there is one.
    if (const size_t last = blocks.size() - 1; seen.ends_short && blocks.size() == keys.size() &&
                                               keys.size() > 1 &&
                                               extent_of_[blocks[last]] == extent_of_[blocks[last - 1]]) {
      ranks[last] = ranks[last - 1];
    }
    for (size_t i = blocks.size(); i-- > 0;) {
      if (Extent& extent = *extent_of_[blocks[i]]; std::exchange(extent.is_held, false)) {
        extent.rank = ranks[i];
        extent.time = time_of(i);
        update(extent);
      }
    }
    return found;
  }

  void store(std::span<const uint32_t> blocks, size_t begin) {
    for (size_t end = 0; begin < blocks.size(); begin = end) {
      end = std::min<size_t>(blocks.size(), (begin / extent_blocks_ + 1) * extent_blocks_);
      Extent& extent = extents_[blocks[begin]];
      extent = {.parent = begin == 0 ? nullptr : extent_of_[blocks[begin - 1]],
                .blocks = blocks.subspan(begin, end - begin),
                .is_held = true};
      if (extent.parent != nullptr) {
        ++extent.parent->children;
      }
      for (const uint32_t block : extent.blocks) {
        extent_of_[block] = &extent;
      }
      stored_ += extent.blocks.size();
    }
  }

  void evict(Extent& extent) {
    for (const uint32_t block : extent.blocks) {
      extent_of_[block] = nullptr;
    }
    stored_ -= std::exchange(extent.blocks, {}).size();
    update(extent);
    if (extent.parent != nullptr) {
      --extent.parent->children;
      update(*extent.parent);
    }
  }

  void update(Extent& extent) {
    const bool may_go = !extent.blocks.empty() && !extent.is_held && extent.children == 0;
    if (std::exchange(extent.is_queued, may_go) != may_go) {
      may_go ? queue_.insert(extent, extent.rank, extent.time)
             : queue_.erase(extent, extent.rank, extent.time);
    }
  }

  const Trace& trace_;
  uint64_t capacity_;
  uint64_t extent_blocks_;
  Policy policy_;
  std::vector<Extent> extents_;     // by their first blocks
  std::vector<Extent*> extent_of_;  // by block; null unless it is stored
  uint64_t stored_ = 0;
  ReuseTracker tracker_;
  Queue<Extent> queue_;
};

}  // namespace

uint32_t& Trace::slot_of(uint64_t key) {
  for (size_t place = key;; ++place) {
    uint32_t& slot = index_[place & (index_.size() - 1)];
    if (slot == kFreeSlot || ((slot & ~kNumberMask) == tag_of(key) && keys_[slot & kNumberMask] == key)) {
      return slot;
    }
  }
}

void Trace::grow_index(size_t blocks) {
  const size_t slots = std::bit_ceil(2 * std::min(blocks, kMaxBlocks));
  if (slots <= index_.size()) {
    return;
  }
  free_index();
  index_.resize(slots, kFreeSlot);
  for (uint32_t number = 0; number < keys_.size(); ++number) {
    slot_of(keys_[number]) = tag_of(keys_[number]) | number;
  }
}

bool Trace::add(uint64_t tokens, std::span<const uint64_t> ids) {
  grow_index(keys_.size() + ids.size());
  // All keys come first, so that the cache misses of their slots overlap.
  std::vector<uint64_t> keys;
  keys.reserve(ids.size());
  for (const uint64_t id : ids) {
    keys.push_back(util::checksum(std::as_bytes(std::span(&id, 1)), keys.empty() ? 0 : keys.back()));
    __builtin_prefetch(&index_[keys.back() & (index_.size() - 1)]);
  }
  Request request{tokens};
  request.blocks.reserve(ids.size());
  for (const uint64_t key : keys) {
    uint32_t& slot = slot_of(key);
    if (slot == kFreeSlot) {
      if (keys_.size() == kMaxBlocks) {
        return false;
      }
      slot = tag_of(key) | static_cast<uint32_t>(keys_.size());
      keys_.push_back(key);
    }
    request.blocks.push_back(slot & kNumberMask);
  }
  id_count_ += ids.size();
  requests_.push_back(std::move(request));
  return true;
}

Replay replay(const Trace& trace, uint64_t capacity_blocks, Policy policy, uint64_t max_extent_blocks) {
  const uint64_t extent_blocks = std::min(capacity_blocks / kExtentsPerStore, max_extent_blocks);
  return Store(trace, capacity_blocks, std::bit_floor(std::max<uint64_t>(extent_blocks, 1)), policy)
      .replay([](size_t request, size_t) { return static_cast<int64_t>(request); });
}

Replay replay_with_foresight(const Trace& trace, uint64_t capacity_blocks) {
  const std::vector<Trace::Request>& requests = trace.requests();
  std::vector<std::vector<int64_t>> next_uses(requests.size());
  std::vector<int64_t> next_use(trace.keys().size(), INT64_MAX);
  for (size_t number = requests.size(); number-- > 0;) {
    for (const uint32_t block : requests[number].blocks) {
      next_uses[number].push_back(std::exchange(next_use[block], static_cast<int64_t>(number)));
    }
  }
  // LRU, on a clock by which what is needed last was used first.
  return Store(trace, capacity_blocks, 1, Policy::Lru).replay([&](size_t request, size_t block) {
    return -next_uses[request][block];
  });
}

}  // namespace statecache::eviction
