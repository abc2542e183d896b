// Remembers why recent entries were removed, so that a miss can name its cause. It decides no hit, which
// is why short keys will do. Not thread-safe: the tree's lock guards it.
#pragma once

#include <deque>
#include <optional>
#include <unordered_map>
#include <vector>

#include "store/entry.h"

namespace statecache::store {

struct Removal {
  uint64_t key = 0;
  uint32_t end_token = 0;
  StopReason reason = StopReason::Evicted;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(key, end_token, reason);
  }
};

class History {
 public:
  explicit History(size_t max_removals) : max_removals_(max_removals) {}

  void add(const Entry& entry, StopReason reason);
  void add(const Removal& removal);
  void forget(const Entry& entry);
  // The latest removal of that node, or of an attachment of that kind from it.
  std::optional<Removal> find(const Digest& node, EntryKind kind) const;

  std::vector<Removal> oldest_first() const;
  void clear();

 private:
  size_t max_removals_;
  std::deque<Removal> removals_;
  uint64_t dropped_ = 0;                              // from the front of removals_
  std::unordered_map<uint64_t, uint64_t> positions_;  // counted from the first removal ever
};

}  // namespace statecache::store
