// The blocks that may go, and which goes next. It borrows them. Not thread-safe.
#pragma once

#include <cmath>
#include <limits>
#include <map>
#include <set>
#include <tuple>

#include "eviction/demand.h"

namespace statecache::eviction {

constexpr uint8_t kWorthless = 64;  // as Standing::halvings

template <class Item>
class Queue {
 public:
  // An item's worth and time. The least of several queues' choices goes first.
  using Choice = std::tuple<float, int64_t, Item*>;

  // `time` orders uses more finely than ticks do. An item is erased with the values that it was inserted
  // with.
  void insert(Item& item, Standing standing, int64_t time) {
    lanes_[lane_of(standing)].emplace(standing.tick, time, &item);
    by_time_.emplace(time, &item);
  }

  void erase(Item& item, Standing standing, int64_t time) {
    const auto lane = lanes_.find(lane_of(standing));
    lane->second.erase({standing.tick, time, &item});
    if (lane->second.empty()) {
      lanes_.erase(lane);
    }
    by_time_.erase({time, &item});
  }

  Item* longest_unused() const { return by_time_.empty() ? nullptr : by_time_.begin()->second; }

  Choice choose(Policy policy, Demand& demand) const {
    if (by_time_.empty()) {
      return kNoChoice;
    }
    return policy == Policy::Lru ? Choice{0, by_time_.begin()->first, longest_unused()}
                                 : least_worth(demand.outlook(), demand.now());
  }

  Item* next(Policy policy, Demand& demand) const { return std::get<Item*>(choose(policy, demand)); }

 private:
  using Lane = std::pair<Cohort, uint8_t>;
  using Place = std::tuple<uint64_t, int64_t, Item*>;

  static constexpr Choice kNoChoice{std::numeric_limits<float>::infinity(), 0, nullptr};

  static Lane lane_of(Standing standing) { return {standing.cohort, standing.halvings}; }

  // Worth mostly falls with age, but in a loop it rises until the block's turn comes. So each lane offers
  // both ends.
  Choice least_worth(const Outlook& outlook, uint64_t now) const {
    Choice least = kNoChoice;
    for (const auto& [lane, places] : lanes_) {
      for (const auto& [tick, time, item] : {*places.begin(), *places.rbegin()}) {
        least =
            std::min(least, {std::ldexp(outlook.worth(lane.first, now - tick), -lane.second), time, item});
      }
    }
    return least;
  }

  std::map<Lane, std::set<Place>> lanes_;
  std::set<std::pair<int64_t, Item*>> by_time_;
};

}  // namespace statecache::eviction
