// Which entry goes next. Not thread-safe: the tree's lock guards it.
#pragma once

#include <functional>

#include "eviction/queue.h"
#include "store/entry.h"
#include "store/settings.h"

namespace statecache::store {

// The entries that can go: live leaves that nobody holds. Since only leaves are here, a prompt loses its
// tail first, and its checkpoints and window rows before the rows under them.
class EvictionQueue {
 public:
  using Filter = std::function<bool(const Entry&)>;

  // Gives each of these namespaces a queue of its own. All others share one.
  void separate(const Quotas& namespaces);

  // An entry is taken out before its usage changes, and offered again after any change.
  void take_out(Entry& entry);
  void offer(Entry& entry);

  // Of a namespace that has its own queue.
  Entry* next(eviction::Policy policy, std::string_view namespace_name);
  // Of all. Such a namespace is passed over if `may_go` refuses its next entry.
  Entry* next(eviction::Policy policy, const Filter& may_go);
  Entry* longest_unused();
  eviction::ReuseTracker& demand() { return demand_; }

 private:
  using Queue = eviction::Queue<Entry>;

  Queue& queue_of(std::string_view namespace_name);

  eviction::ReuseTracker demand_;
  std::map<std::string, Queue, std::less<>> own_queues_;
  Queue other_queue_;
};

}  // namespace statecache::store
