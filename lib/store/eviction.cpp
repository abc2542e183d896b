#include "store/eviction.h"

namespace statecache::store {

void EvictionQueue::take_out(Entry& entry) {
  if (std::exchange(entry.queued, false)) {
    queue_.erase(entry, entry.usage.standing, entry.usage.last_used_us);
  }
}

void EvictionQueue::offer(Entry& entry) {
  if (entry.state != EntryState::Live || entry.holds > 0 || !entry.is_leaf()) {
    take_out(entry);
  } else if (!std::exchange(entry.queued, true)) {
    queue_.insert(entry, entry.usage.standing, entry.usage.last_used_us);
  }
}

}  // namespace statecache::store
