#include "store/history.h"

namespace statecache::store {
namespace {

uint64_t key_of(const Digest& node, EntryKind kind) {
  return short_key(node) + static_cast<uint64_t>(kind);
}

}  // namespace

void History::add(const Entry& entry, StopReason reason) {
  add({key_of(entry.node, entry.kind), static_cast<uint32_t>(entry.tokens.end), reason});
}

void History::add(const Removal& removal) {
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

void History::forget(const Entry& entry) {
  positions_.erase(key_of(entry.node, entry.kind));
}

std::optional<Removal> History::find(const Digest& node, EntryKind kind) const {
  const auto found = positions_.find(key_of(node, kind));
  if (found == positions_.end()) {
    return std::nullopt;
  }
  return removals_[found->second - dropped_];
}

std::vector<Removal> History::oldest_first() const {
  std::vector<Removal> current;
  for (size_t i = 0; i < removals_.size(); ++i) {
    if (const auto found = positions_.find(removals_[i].key);
        found != positions_.end() && found->second == dropped_ + i) {
      current.push_back(removals_[i]);
    }
  }
  return current;
}

void History::clear() {
  removals_.clear();
  positions_.clear();
}

}  // namespace statecache::store
