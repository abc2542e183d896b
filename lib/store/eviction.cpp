#include "store/eviction.h"

namespace statecache::store {
namespace {

class LruPolicy final : public EvictionPolicy {
 public:
  int64_t rank(const Entry& entry) override { return entry.usage.last_used_us; }
};

}  // namespace

std::unique_ptr<EvictionPolicy> make_lru_policy() {
  return std::make_unique<LruPolicy>();
}

void EvictionQueue::take_out(Entry& entry) {
  if (entry.queued) {
    by_rank_.erase({entry.rank, &entry});
    by_last_use_.erase({entry.usage.last_used_us, &entry});
    entry.queued = false;
  }
}

void EvictionQueue::offer(Entry& entry) {
  if (entry.state != EntryState::Live || entry.holds > 0 || !entry.is_leaf()) {
    take_out(entry);
  } else if (!entry.queued) {
    entry.rank = policy_->rank(entry);
    by_rank_.emplace(entry.rank, &entry);
    by_last_use_.emplace(entry.usage.last_used_us, &entry);
    entry.queued = true;
  }
}

}  // namespace statecache::store
