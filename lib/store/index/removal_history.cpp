#include "store/index/removal_history.h"

namespace statecache::store {
namespace {

uint64_t key_of(const Digest& node, ExtentKind kind) {
  return short_key(node) + static_cast<uint64_t>(kind);
}

}  // namespace

void RemovalHistory::add(const Digest& node, ExtentKind kind, uint64_t end_token, StopReason reason) {
  add({key_of(node, kind), static_cast<uint32_t>(end_token), reason});
}

void RemovalHistory::add(const Removal& removal) {
  const util::MutexLock lock(mutex_);
  positions_[removal.key] = dropped_ + removals_.size();
  removals_.push_back(removal);
  if (removals_.size() > max_removals_) {
    if (const auto oldest = positions_.find(removals_.front().key);
        oldest != positions_.end() && oldest->second == dropped_) {
      positions_.erase(oldest);
    }
    removals_.pop_front();
    ++dropped_;
  }
}

void RemovalHistory::forget(const Digest& node, ExtentKind kind) {
  const util::MutexLock lock(mutex_);
  positions_.erase(key_of(node, kind));
}

std::optional<Removal> RemovalHistory::find(const Digest& node, ExtentKind kind) const {
  const util::MutexLock lock(mutex_);
  const auto found = positions_.find(key_of(node, kind));
  if (found == positions_.end()) {
    return std::nullopt;
  }
  return removals_[found->second - dropped_];
}

std::vector<Removal> RemovalHistory::oldest_first() const {
  const util::MutexLock lock(mutex_);
  std::vector<Removal> current;
  for (size_t i = 0; i < removals_.size(); ++i) {
    if (const auto found = positions_.find(removals_[i].key);
        found != positions_.end() && found->second == dropped_ + i) {
      current.push_back(removals_[i]);
    }
  }
  return current;
}

void RemovalHistory::clear() {
  const util::MutexLock lock(mutex_);
  removals_.clear();
  positions_.clear();
}

}  // namespace statecache::store
