// The latest clears of users' salts, so that a put that was in flight during one can't bring the user's state
// back. Not thread-safe.
#pragma once

#include <map>

#include <chrono>
#include "store/index/keys.h"

namespace statecache::store {

class SaltClears {
 public:
  using Clock = std::chrono::steady_clock;

  // As in Remover::marks_of_salt().
  void add(uint64_t mark) {
    if (cleared_at_.size() == kMaxMarks) {
      cleared_at_.clear();
      forgotten_at_ = Clock::now();
    }
    cleared_at_[mark] = Clock::now();
  }

  bool voids(std::string_view namespace_name, uint64_t salt_tag, Clock::time_point began) const {
    const auto is_later = [&](uint64_t mark) {
      const auto found = cleared_at_.find(mark);
      return (found == cleared_at_.end() ? forgotten_at_ : found->second) > began;
    };
    return salt_tag != 0 && (is_later(salt_tag) || is_later(salt_tag_in(namespace_name, salt_tag)));
  }

 private:
  static constexpr size_t kMaxMarks = 16384;

  std::map<uint64_t, Clock::time_point> cleared_at_;
  Clock::time_point forgotten_at_;
};

}  // namespace statecache::store
