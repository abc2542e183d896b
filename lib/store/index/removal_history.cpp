#include "store/index/removal_history.h"

namespace statecache::store {
namespace {

uint64_t key_of(const Digest& node, ExtentKind kind) {
  return short_key(node) + static_cast<uint64_t>(kind);
}

uint16_t start_of(const Digest& key) {
  return static_cast<uint16_t>(short_key(key));
}

}  // namespace

void RemovalHistory::add(const Extent& extent, StopReason reason) {
  add({key_of(extent.nodes.front().key, ExtentKind::Rows), static_cast<uint32_t>(extent.tokens.end), reason,
       static_cast<uint32_t>(extent.tokens_of(static_cast<uint32_t>(extent.nodes.size() - 1)).begin),
       start_of(extent.nodes.back().key), start_of(extent.end_key)});
}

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

uint64_t RemovalHistory::former_tokens(const KeyedPrompt& prompt, uint64_t stored_tokens) const {
  const auto has_prefix = [&](uint64_t tokens, uint16_t key) {
    return tokens > stored_tokens && tokens <= prompt.length() &&
           start_of(prompt.block_of(tokens - 1).key_at(tokens)) == key;
  };
  // Where the prompt leaves an extent in its middle, the next one is unknown, unless it starts with a block.
  for (uint64_t position = stored_tokens, gaps = 0; position < prompt.length() && gaps < 2;) {
    const Block& block = prompt.block_of(position);
    const auto removal = find(block.key_at(position + 1), ExtentKind::Rows);
    if (removal && has_prefix(removal->end_token, removal->end_key)) {
      position = stored_tokens = std::max<uint64_t>(removal->end_token, position + 1);
    } else if (removal) {
      const uint64_t last = removal->last_node_begin + uint64_t{1};
      stored_tokens = std::max(position + 1, has_prefix(last, removal->last_node_key) ? last : 0);
      position = prompt.block_of(stored_tokens - 1).range().end;
    } else {
      position = block.range().end;
    }
    gaps = removal ? 0 : gaps + 1;
  }
  return stored_tokens;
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
