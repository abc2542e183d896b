#include "eviction/simulator.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "eviction/queue.h"
#include "eviction/write_budget.h"

namespace statecache::eviction {
namespace {

// Consecutive blocks of one request, which are evicted together.
struct Extent {
  Extent* parent = nullptr;
  std::span<const uint32_t> blocks;
  uint64_t space = 0;  // like all space here, in tokens
  EvictionRank rank;
  int64_t time = 0;
  uint32_t children = 0;
  bool is_in_memory = false;
  bool is_held = false;
  bool is_queued = false;
};

struct Tier {
  uint64_t capacity = 0;
  uint64_t stored = 0;
  Queue<Extent> queue;
};

uint64_t space_of(uint64_t blocks) {
  return std::min(blocks, UINT64_MAX / 2 / Trace::kBlockTokens) * Trace::kBlockTokens;
}

uint64_t tokens_per_extent(const Trace& trace, const Hardware& hardware) {
  const uint64_t by_memory =
      hardware.memory_blocks > 0 ? space_of(hardware.memory_blocks) / kExtentsPerMemoryTier : UINT64_MAX;
  const uint64_t most = std::min(
      {space_of(hardware.disk_blocks) / kExtentsPerStore, by_memory, space_of(hardware.max_extent_blocks)});
  return std::bit_floor(std::max(most, trace.block_tokens()));
}

class Store {
 public:
  Store(const Trace& trace, const Hardware& hardware, Policy policy)
      : trace_(trace),
        extent_tokens_(tokens_per_extent(trace, hardware)),
        policy_(policy),
        extents_(trace.keys().size()),
        extent_of_(trace.keys().size()),
        has_checkpoint_(trace.keys().size()),
        memory_{space_of(hardware.memory_blocks)},
        disk_{space_of(hardware.disk_blocks) + hardware.disk_tokens} {
    budget_.set_daily_limit(space_of(hardware.daily_write_blocks),
                            trace.requests().empty() ? 0 : trace.requests()[0].seconds);
  }

  // time_of(request, block) gives the order in which LRU evicts.
  template <class TimeOf>
  Replay replay(const TimeOf& time_of) {
    Replay replay;
    const std::vector<Trace::Request>& requests = trace_.requests();
    for (size_t number = 0; number < requests.size(); ++number) {
      const uint64_t tokens = requests[number].tokens;
      const uint64_t hit_tokens = hit_of(requests[number]);
      serve(requests[number], [&](size_t block) { return time_of(number, block); });
      if (requests[number].kind == Trace::Kind::Put) {
        continue;
      }
      replay.whole = {replay.whole.tokens + tokens, replay.whole.hit_tokens + hit_tokens};
      if (number >= requests.size() / 2) {
        replay.second_half = {replay.second_half.tokens + tokens, replay.second_half.hit_tokens + hit_tokens};
      }
    }
    replay.written_blocks = written_ / Trace::kBlockTokens;
    return replay;
  }

 private:
  uint64_t hit_of(const Trace::Request& request) const {
    uint64_t reach = 0;
    uint64_t checkpoint = 0;
    for (size_t i = 0; i < request.blocks.size() && extent_of_[request.blocks[i]] != nullptr; ++i) {
      reach += trace_.size_of(request.blocks[i]).tokens;
      if (has_checkpoint_[request.blocks[i]] && reach <= request.tokens && reach % request.align == 0) {
        checkpoint = reach;
      }
    }
    return request.checkpoint_space > 0 ? checkpoint
                                        : std::min(reach, request.tokens) / request.align * request.align;
  }

  uint64_t sum_of(std::span<const uint32_t> blocks, uint32_t Trace::Size::*field) const {
    uint64_t sum = 0;
    for (const uint32_t block : blocks) {
      sum += trace_.size_of(block).*field;
    }
    return sum;
  }

  template <class TimeOf>
  void serve(const Trace::Request& request, const TimeOf& time_of) {
    std::span<const uint32_t> blocks = request.blocks;
    std::vector<uint64_t> keys;
    for (const uint32_t block : blocks) {
      keys.push_back(trace_.keys()[block]);
    }
    const size_t found =
        std::ranges::find(blocks, nullptr, [&](uint32_t block) { return extent_of_[block]; }) -
        blocks.begin();
    seconds_ = request.seconds;
    tracker_.fit((memory_.stored + disk_.stored) / trace_.block_tokens(), ReuseTracker::kUsualHistory);
    const Request seen{keys, found, request.tokens % trace_.block_tokens() != 0};
    const bool is_put = request.kind == Trace::Kind::Put;
    std::vector<EvictionRank> ranks = is_put ? tracker_.note_put(seen) : tracker_.note_lookup(seen);
    uint64_t held_space = 0;
    for (const uint32_t block : blocks.first(found)) {
      if (Extent& extent = *extent_of_[block]; !std::exchange(extent.is_held, true)) {
        held_space += extent.space;
        update(extent);
      }
    }
    for (size_t i = found; i-- > 0 && memory_.capacity > 0;) {
      if (Extent& extent = *extent_of_[blocks[i]];
          extent.is_in_memory && is_widely_shared(ranks[i].access_class)) {
        offer_to_disk(extent, ranks[i]);
        break;
      }
    }
    Extent* last_found = found > 0 ? extent_of_[blocks[found - 1]] : nullptr;
    const uint64_t missing =
        request.kind == Trace::Kind::Lookup ? 0 : sum_of(blocks.subspan(found), &Trace::Size::space);
    if (missing > 0 && make_room(missing, held_space, last_found, ranks[found])) {
      ranks = is_put ? ranks : tracker_.note_put(seen);
      store(blocks, found, missing);
    } else {
      blocks = blocks.first(found);
    }
    if (is_put && request.checkpoint_space > 0 && blocks.size() == keys.size()) {
      store_checkpoint(blocks.back(), request.checkpoint_space);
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
    free_memory(memory_.capacity / kMemoryHeadroomDivisor);
  }

  // In memory if it can. False if the put is too large, or the write budget refuses it.
  bool make_room(uint64_t space, uint64_t held_space, Extent* parent, EvictionRank rank) {
    if (space <= memory_.capacity) {
      free_memory(space + memory_.capacity / kMemoryHeadroomDivisor);
    }
    if (memory_.stored + space <= memory_.capacity) {
      return true;
    }
    if (held_space + space > disk_.capacity ||
        (budget_.is_limited() && !budget_.consider(space, chance_of(rank, tracker_), seconds_))) {
      return false;
    }
    write(parent);
    take_disk(space);
    return true;
  }

  void free_memory(uint64_t space) {
    while (memory_.stored + space > memory_.capacity) {
      Extent* victim = memory_.queue.next(policy_, tracker_);
      if (victim == nullptr) {
        return;
      }
      if (!offer_to_disk(*victim, victim->rank)) {
        evict(*victim);
      }
    }
  }

  // What is on the disk has its whole prefix there, so that it outlives the memory.
  bool offer_to_disk(Extent& extent, EvictionRank rank) {
    uint64_t space = 0;
    for (const Extent* above = &extent; above != nullptr && above->is_in_memory; above = above->parent) {
      space += above->space;
    }
    if (space > disk_.capacity) {
      return false;
    }
    const bool has_room = disk_.stored + space <= disk_.capacity;
    if (!has_room && !is_worth_a_write(policy_, worth_of(rank, tracker_),
                                       std::get<float>(disk_.queue.choose(policy_, tracker_)))) {
      return false;
    }
    if (budget_.is_limited() && !budget_.consider(space, chance_of(rank, tracker_), seconds_)) {
      return false;
    }
    write(&extent);
    return true;
  }

  void write(Extent* extent) {
    std::vector<Extent*> path;
    for (; extent != nullptr && extent->is_in_memory; extent = extent->parent) {
      path.push_back(extent);
      take_disk(extent->space);
      disk_.stored += extent->space;
    }
    for (Extent* moved : path) {
      const bool was_held = std::exchange(moved->is_held, true);
      update(*moved);
      memory_.stored -= moved->space;
      moved->is_in_memory = false;
      moved->is_held = was_held;
      update(*moved);
    }
  }

  void take_disk(uint64_t space) {
    while (disk_.stored + space > disk_.capacity) {
      Extent* victim = disk_.queue.next(policy_, tracker_);
      if (victim == nullptr) {
        break;
      }
      evict(*victim);
    }
    budget_.spend(space, seconds_);
    written_ += space;
  }

  Tier& tier_of(const Extent& extent) { return extent.is_in_memory ? memory_ : disk_; }

  void store(std::span<const uint32_t> blocks, size_t begin, uint64_t space) {
    const bool is_in_memory = memory_.stored + space <= memory_.capacity;
    uint64_t position = sum_of(blocks.first(begin), &Trace::Size::tokens);
    for (size_t end = begin; begin < blocks.size(); begin = end) {
      do {
        position += trace_.size_of(blocks[end++]).tokens;
      } while (end < blocks.size() && position % extent_tokens_ != 0);
      Extent& extent = extents_[blocks[begin]];
      const std::span own = blocks.subspan(begin, end - begin);
      extent = {.parent = begin == 0 ? nullptr : extent_of_[blocks[begin - 1]],
                .blocks = own,
                .space = sum_of(own, &Trace::Size::space),
                .is_in_memory = is_in_memory,
                .is_held = true};
      if (extent.parent != nullptr) {
        ++extent.parent->children;
      }
      for (const uint32_t block : extent.blocks) {
        extent_of_[block] = &extent;
      }
      tier_of(extent).stored += extent.space;
    }
  }

  // It stays for as long as its rows do.
  void store_checkpoint(uint32_t block, uint64_t space) {
    if (has_checkpoint_[block]) {
      return;
    }
    Extent& extent = *extent_of_[block];
    if (!extent.is_in_memory) {
      take_disk(space);
    }
    has_checkpoint_[block] = true;
    extent.space += space;
    tier_of(extent).stored += space;
  }

  void evict(Extent& extent) {
    for (const uint32_t block : extent.blocks) {
      extent_of_[block] = nullptr;
      has_checkpoint_[block] = false;
    }
    tier_of(extent).stored -= extent.space;
    extent.blocks = {};
    update(extent);
    if (extent.parent != nullptr) {
      --extent.parent->children;
      update(*extent.parent);
    }
  }

  void update(Extent& extent) {
    const bool may_go = !extent.blocks.empty() && !extent.is_held && extent.children == 0;
    if (std::exchange(extent.is_queued, may_go) != may_go) {
      Queue<Extent>& queue = tier_of(extent).queue;
      may_go ? queue.insert(extent, extent.rank, extent.time) : queue.erase(extent, extent.rank, extent.time);
    }
  }

  const Trace& trace_;
  uint64_t extent_tokens_;
  Policy policy_;
  std::vector<Extent> extents_;       // by their first blocks
  std::vector<Extent*> extent_of_;    // by block; null unless it is stored
  std::vector<bool> has_checkpoint_;  // by block
  Tier memory_;
  Tier disk_;
  WriteBudget budget_;
  double seconds_ = 0;
  uint64_t written_ = 0;
  ReuseTracker tracker_;
};

}  // namespace

Replay replay(const Trace& trace, const Hardware& hardware, Policy policy) {
  return Store(trace, hardware, policy).replay([](size_t request, size_t) {
    return static_cast<int64_t>(request);
  });
}

Replay replay_with_foresight(const Trace& trace, const Hardware& hardware) {
  const std::vector<Trace::Request>& requests = trace.requests();
  std::vector<std::vector<int64_t>> next_uses(requests.size());
  std::vector<int64_t> next_use(trace.keys().size(), INT64_MAX);
  for (size_t number = requests.size(); number-- > 0;) {
    for (const uint32_t block : requests[number].blocks) {
      next_uses[number].push_back(next_use[block]);
      if (requests[number].kind != Trace::Kind::Put) {
        next_use[block] = static_cast<int64_t>(number);
      }
    }
  }
  // LRU, on a clock by which what is needed last was used first.
  return Store(trace,
               {.disk_blocks = hardware.disk_blocks + hardware.memory_blocks,
                .max_extent_blocks = 1,
                .disk_tokens = hardware.disk_tokens},
               Policy::Lru)
      .replay([&](size_t request, size_t block) { return -next_uses[request][block]; });
}

}  // namespace statecache::eviction
