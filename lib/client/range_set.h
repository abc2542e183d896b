#pragma once

#include <iterator>
#include <map>
#include <vector>

#include "manifest/geometry.h"

namespace statecache::client {

// A set of numbers, kept as runs. A plain value.
class RangeSet {
 public:
  // Adds a range that isn't empty. False, and nothing changes, if a part of it is there already.
  bool insert(model::Range range) {
    auto after = runs_.lower_bound(range.begin);
    const auto before = after == runs_.begin() ? runs_.end() : std::prev(after);
    if ((after != runs_.end() && after->first < range.end) ||
        (before != runs_.end() && before->second > range.begin)) {
      return false;
    }
    if (after != runs_.end() && after->first == range.end) {
      range.end = after->second;
      runs_.erase(after);
    }
    if (before != runs_.end() && before->second == range.begin) {
      before->second = range.end;
    } else {
      runs_.emplace(range.begin, range.end);
    }
    return true;
  }

  // The parts of a range that aren't in the set, in order.
  std::vector<model::Range> gaps(model::Range range) const {
    std::vector<model::Range> result;
    auto run = runs_.upper_bound(range.begin);
    if (run != runs_.begin()) {
      --run;
    }
    for (; run != runs_.end() && run->first < range.end; ++run) {
      if (run->first > range.begin) {
        result.push_back({range.begin, run->first});
      }
      range.begin = std::max(range.begin, run->second);
    }
    if (!range.empty()) {
      result.push_back(range);
    }
    return result;
  }

 private:
  std::map<uint64_t, uint64_t> runs_;  // begin to end
};

}  // namespace statecache::client
