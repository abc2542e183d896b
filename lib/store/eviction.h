// Which entry goes next. Not thread-safe: the tree's lock guards it.
#pragma once

#include "eviction/queue.h"
#include "store/entry.h"

namespace statecache::store {

// The entries that can go: live leaves that nobody holds. Since only leaves are here, a prompt loses its
// tail first, and its checkpoints and window rows before the rows under them.
class EvictionQueue {
 public:
  // An entry is taken out before its usage changes, and offered again after any change.
  void take_out(Entry& entry);
  void offer(Entry& entry);

  Entry* next(eviction::Policy policy) { return queue_.next(policy, demand_); }
  Entry* longest_unused() const { return queue_.longest_unused(); }
  eviction::Demand& demand() { return demand_; }

 private:
  eviction::Demand demand_;
  eviction::Queue<Entry> queue_;
};

}  // namespace statecache::store
