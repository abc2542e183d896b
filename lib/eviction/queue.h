// The blocks that may go, and which goes next. It borrows them. Not thread-safe.
#pragma once

#include <cmath>
#include <limits>
#include <map>
#include <set>
#include <tuple>

#include "eviction/reuse_tracker.h"

namespace statecache::eviction {

constexpr uint8_t kWorthless = 64;  // as EvictionRank::discount_log2

// Whether a block that leaves the memory should push the least valuable one off a full disk. That costs a
// write, so it has to gain clearly. LRU knows no worth, and writes everything.
inline bool is_worth_a_write(Policy policy, float worth, float least_worth_on_disk) {
  constexpr float kMinGain = 1.5;
  return policy == Policy::Lru || worth > kMinGain * least_worth_on_disk;
}

inline float worth_of(EvictionRank rank, ReuseTracker& tracker) {
  return std::ldexp(tracker.estimate().worth(rank.access_class, tracker.now() - rank.tick),
                    -rank.discount_log2);
}

inline float chance_of(EvictionRank rank, ReuseTracker& tracker) {
  return std::ldexp(tracker.estimate().chance(rank.access_class, tracker.now() - rank.tick),
                    -rank.discount_log2);
}

template <class Item>
class Queue {
 public:
  // An item's worth and time. The least of several queues' choices goes first.
  using Choice = std::tuple<float, int64_t, Item*>;
  static constexpr Choice kNoChoice{std::numeric_limits<float>::infinity(), 0, nullptr};

  // `time` orders uses more finely than ticks do. An item is erased with the values that it was inserted
  // with.
  void insert(Item& item, EvictionRank rank, int64_t time) {
    lanes_[lane_of(rank)].emplace(rank.tick, time, &item);
    by_time_.emplace(time, &item);
  }

  void erase(Item& item, EvictionRank rank, int64_t time) {
    const auto lane = lanes_.find(lane_of(rank));
    lane->second.erase({rank.tick, time, &item});
    if (lane->second.empty()) {
      lanes_.erase(lane);
    }
    by_time_.erase({time, &item});
  }

  Item* longest_unused() const { return by_time_.empty() ? nullptr : by_time_.begin()->second; }

  Choice choose(Policy policy, ReuseTracker& tracker) const {
    if (by_time_.empty()) {
      return kNoChoice;
    }
    return policy == Policy::Lru ? Choice{0, by_time_.begin()->first, longest_unused()}
                                 : least_worth(tracker.estimate(), tracker.now());
  }

  Item* next(Policy policy, ReuseTracker& tracker) const { return std::get<Item*>(choose(policy, tracker)); }

 private:
  using Lane = std::pair<AccessClass, uint8_t>;
  using Place = std::tuple<uint64_t, int64_t, Item*>;

  static Lane lane_of(EvictionRank rank) { return {rank.access_class, rank.discount_log2}; }

  // Worth mostly falls with age, but in a loop it rises until the block's turn comes. So each lane offers
  // both ends.
  Choice least_worth(const ReuseEstimate& estimate, uint64_t now) const {
    Choice least = kNoChoice;
    for (const auto& [lane, places] : lanes_) {
      for (const auto& [tick, time, item] : {*places.begin(), *places.rbegin()}) {
        least =
            std::min(least, {std::ldexp(estimate.worth(lane.first, now - tick), -lane.second), time, item});
      }
    }
    return least;
  }

  std::map<Lane, std::set<Place>> lanes_;
  std::set<std::pair<int64_t, Item*>> by_time_;
};

}  // namespace statecache::eviction
