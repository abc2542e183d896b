#include "eviction/trace.h"

#include <algorithm>
#include <bit>

#include "util/checksum.h"

namespace statecache::eviction {
namespace {

// A slot of the index has a block's number in its low bits, and above them enough of the key that a search
// seldom has to look at another block's.
constexpr uint32_t kNumberMask = Trace::kMaxBlocks - 1;
constexpr uint32_t kFreeSlot = 0;

uint32_t slot_tag_of(uint64_t key) {
  return (static_cast<uint32_t>(key >> 32U) | 1U << 31U) & ~kNumberMask;
}

}  // namespace

uint32_t& Trace::slot_of(uint64_t key) {
  for (size_t place = key;; ++place) {
    uint32_t& slot = index_[place & (index_.size() - 1)];
    if (slot == kFreeSlot ||
        ((slot & ~kNumberMask) == slot_tag_of(key) && keys_[slot & kNumberMask] == key)) {
      return slot;
    }
  }
}

void Trace::grow_index(size_t blocks) {
  const size_t slots = std::bit_ceil(2 * std::min(blocks, kMaxBlocks));
  if (slots <= index_.size()) {
    return;
  }
  free_index();
  index_.resize(slots, kFreeSlot);
  for (uint32_t number = 0; number < keys_.size(); ++number) {
    slot_of(keys_[number]) = slot_tag_of(keys_[number]) | number;
  }
}

bool Trace::add(Request request, std::span<const uint64_t> ids, std::span<const Size> sizes) {
  grow_index(keys_.size() + ids.size());
  // All keys come first, so that the cache misses of their slots overlap.
  std::vector<uint64_t> keys;
  keys.reserve(ids.size());
  for (const uint64_t id : ids) {
    keys.push_back(util::checksum(std::as_bytes(std::span(&id, 1)), keys.empty() ? 0 : keys.back()));
    __builtin_prefetch(&index_[keys.back() & (index_.size() - 1)]);
  }
  request.blocks.reserve(ids.size());
  for (const uint64_t key : keys) {
    uint32_t& slot = slot_of(key);
    if (slot == kFreeSlot) {
      if (keys_.size() == kMaxBlocks) {
        return false;
      }
      slot = slot_tag_of(key) | static_cast<uint32_t>(keys_.size());
      keys_.push_back(key);
      if (!sizes.empty()) {
        sizes_.push_back(sizes[request.blocks.size()]);
      }
    }
    request.blocks.push_back(slot & kNumberMask);
  }
  id_count_ += ids.size();
  lookup_count_ += request.kind == Kind::Put ? 0 : 1;
  requests_.push_back(std::move(request));
  return true;
}

}  // namespace statecache::eviction
