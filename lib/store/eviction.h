// Which entry goes next. Not thread-safe: the tree's lock guards it.
#pragma once

#include <memory>
#include <set>

#include "store/entry.h"

namespace statecache::store {

class EvictionPolicy {
 public:
  virtual ~EvictionPolicy() = default;

  // The lowest rank goes first. Asked whenever an entry becomes evictable, or is used while it is.
  virtual int64_t rank(const Entry& entry) = 0;
};

std::unique_ptr<EvictionPolicy> make_lru_policy();

// The entries that can go: live leaves that nobody holds. Since only leaves are here, a prompt loses its
// tail first, and its checkpoints and window rows before the rows under them.
class EvictionQueue {
 public:
  explicit EvictionQueue(std::unique_ptr<EvictionPolicy> policy) : policy_(std::move(policy)) {}

  // An entry is taken out before its usage changes, and offered again after any change.
  void take_out(Entry& entry);
  void offer(Entry& entry);

  Entry* lowest_ranked() const { return by_rank_.empty() ? nullptr : by_rank_.begin()->second; }
  Entry* longest_unused() const { return by_last_use_.empty() ? nullptr : by_last_use_.begin()->second; }

 private:
  std::unique_ptr<EvictionPolicy> policy_;
  std::set<std::pair<int64_t, Entry*>> by_rank_;
  std::set<std::pair<int64_t, Entry*>> by_last_use_;
};

}  // namespace statecache::store
