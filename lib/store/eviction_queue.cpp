#include "store/eviction_queue.h"

namespace statecache::store {

EvictionQueue::Queue& EvictionQueue::queue_of(std::string_view namespace_name) {
  const auto found = own_queues_.find(namespace_name);
  return found == own_queues_.end() ? other_queue_ : found->second;
}

void EvictionQueue::separate(const Quotas& namespaces) {
  std::vector<Entry*> moved;
  const auto take_all = [&](Queue& queue) {
    while (Entry* entry = queue.longest_unused()) {
      take_out(*entry);
      moved.push_back(entry);
    }
  };
  for (auto queue = own_queues_.begin(); queue != own_queues_.end();) {
    if (namespaces.contains(queue->first)) {
      ++queue;
    } else {
      take_all(queue->second);
      queue = own_queues_.erase(queue);
    }
  }
  if (own_queues_.size() < namespaces.size()) {
    take_all(other_queue_);
    for (const auto& [name, quota] : namespaces) {
      own_queues_.try_emplace(name);
    }
  }
  for (Entry* entry : moved) {
    offer(*entry);
  }
}

void EvictionQueue::take_out(Entry& entry) {
  if (std::exchange(entry.queued, false)) {
    queue_of(entry.scope->key.namespace_name).erase(entry, entry.usage.standing, entry.usage.last_used_us);
  }
}

void EvictionQueue::offer(Entry& entry) {
  if (entry.state != EntryState::Live || entry.holds > 0 || !entry.is_leaf()) {
    take_out(entry);
  } else if (!std::exchange(entry.queued, true)) {
    queue_of(entry.scope->key.namespace_name).insert(entry, entry.usage.standing, entry.usage.last_used_us);
  }
}

Entry* EvictionQueue::next(eviction::Policy policy, std::string_view namespace_name) {
  const auto found = own_queues_.find(namespace_name);
  return found == own_queues_.end() ? nullptr : found->second.next(policy, demand_);
}

Entry* EvictionQueue::next(eviction::Policy policy, const Filter& may_go) {
  Queue::Choice best = other_queue_.choose(policy, demand_);
  for (const auto& [name, queue] : own_queues_) {
    if (const Queue::Choice choice = queue.choose(policy, demand_);
        choice < best && may_go(*std::get<Entry*>(choice))) {
      best = choice;
    }
  }
  return std::get<Entry*>(best);
}

Entry* EvictionQueue::longest_unused() {
  return next(eviction::Policy::Lru, [](const Entry&) { return true; });
}

}  // namespace statecache::store
