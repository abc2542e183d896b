#include "llama/proxy/ram_cache.h"

#include <algorithm>

namespace statecache::proxy {
namespace {

constexpr size_t kMaxFiles = 1024;  // each takes a descriptor

bool supersedes(const SlotContent& later, const SlotContent& earlier) {
  if (later.salt != earlier.salt || later.scales != earlier.scales) {
    return false;
  }
  const uint64_t common = common_prefix(later.tokens, earlier.tokens);
  return later.tokens == earlier.tokens ||
         (later.prompt_tokens > earlier.prompt_tokens &&
          (common == earlier.tokens.size() || earlier.is_continued_by(common)));
}

}  // namespace

uint64_t RamCache::bytes() const {
  const std::lock_guard lock(mutex_);
  return bytes_;
}

void RamCache::add(SavedSlot saved) {
  const uint64_t size = saved.file->content().size();
  if (size > max_bytes_ || saved.content.tokens.empty()) {
    return;
  }
  decltype(saved_) dropped;  // freeing a large file takes time, so it happens after the lock
  const std::lock_guard lock(mutex_);
  const auto drop = [&](auto entry) {
    bytes_ -= (*entry)->file->content().size();
    dropped.splice(dropped.end(), saved_, entry);
  };
  for (auto next = saved_.begin(); next != saved_.end();) {
    if (const auto entry = next++; supersedes(saved.content, (*entry)->content)) {
      drop(entry);
    }
  }
  while (bytes_ > max_bytes_ - size || saved_.size() >= kMaxFiles) {
    drop(saved_.begin());
  }
  bytes_ += size;
  saved_.push_back(std::make_shared<const SavedSlot>(std::move(saved)));
}

RamCache::Found RamCache::find(const Query& query, const Examined& cache) const {
  const std::lock_guard lock(mutex_);
  Found best;
  for (const auto& saved : saved_) {
    const uint64_t usable = saved->content.usable_for(query, cache);
    if (usable >= best.usable_tokens && is_worth_moving(usable, saved->content.length)) {
      best = {saved, usable};
    }
  }
  return best;
}

void RamCache::note_use(const std::shared_ptr<const SavedSlot>& saved) {
  const std::lock_guard lock(mutex_);
  if (const auto entry = std::ranges::find(saved_, saved); entry != saved_.end()) {
    saved_.splice(saved_.end(), saved_, entry);
  }
}

}  // namespace statecache::proxy
