// Remembers why recent extents were removed, so that a miss can name its cause. It decides no hit, which is
// why short keys will do. Thread-safe.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <deque>
#include <optional>
#include <vector>

#include "store/index/extent.h"
#include "util/mutex.h"

namespace statecache::store {

struct Removal {
  uint64_t key = 0;
  uint32_t end_token = 0;
  StopReason reason = StopReason::Evicted;
  // A node's key vouches only for its first token. These vouch for the rest of the extent, and aren't saved.
  uint32_t last_node_begin = 0;
  uint16_t last_node_key = 0;
  uint16_t end_key = 0;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(key, end_token, reason);
  }
};

class RemovalHistory {
 public:
  explicit RemovalHistory(size_t max_removals) : max_removals_(max_removals) {}

  // `node` is the one that was removed, or the one with an attachment's last token.
  void add(const Digest& node, ExtentKind kind, uint64_t end_token, StopReason reason);
  // For the rows of a prompt.
  void add(const Extent& extent, StopReason reason);
  void add(const Removal& removal);
  void forget(const Digest& node, ExtentKind kind);
  // The latest removal of that node, or of an attachment of that kind from it.
  std::optional<Removal> find(const Digest& node, ExtentKind kind) const;

  // Where the prompt's rows ended for certain, given that those up to `stored_tokens` are still there.
  uint64_t former_tokens(const KeyedPrompt& prompt, uint64_t stored_tokens) const;

  std::vector<Removal> oldest_first() const;
  void clear();

 private:
  const size_t max_removals_;
  mutable util::Mutex mutex_;
  std::deque<Removal> removals_ SC_GUARDED_BY(mutex_);
  uint64_t dropped_ SC_GUARDED_BY(mutex_) = 0;  // from the front of removals_
  // Counted from the first removal ever.
  boost::unordered_flat_map<uint64_t, uint64_t> positions_ SC_GUARDED_BY(mutex_);
};

}  // namespace statecache::store
