// The prefixes that an operator keeps from eviction and expiry. For one thread, the committer's. It does no
// I/O: the PinKeeper saves them.
#pragma once

#include <map>

#include "store/index/path.h"
#include "store/space/extent_refs.h"

namespace statecache::store {

constexpr size_t kMaxPins = 4096;

class PinTable {
 public:
  using Key = std::pair<Digest, uint64_t>;  // the node that a prefix ends in, and its length

  explicit PinTable(RefTracker& tracker) : tracker_(tracker) {}

  // `ranges` are all of the prefix, and in the tree. Pinning it again only sets the expiry.
  void add(const PinRecord& record, std::vector<FileRange> ranges);
  bool remove(const Key& key);
  // Removes those that have expired or lost a file. Returns their count.
  size_t sweep(int64_t now_us);
  // Moves the pins on those extents to their copy. Returns whether any moved.
  bool replace(std::span<const ExtentPtr> originals, const ExtentPtr& copy);

  std::optional<PinRecord> find(const Key& key) const;
  // Whether any pinned prefix goes through that node.
  bool covers(const NodeRef& node) const;
  std::vector<PinRecord> records() const;
  std::vector<PinRecord> records_of(const Digest& node) const;
  // Rises with every change.
  uint64_t changes() const { return changes_; }
  size_t size() const { return pins_.size(); }
  uint64_t pinned_bytes() const { return pinned_bytes_; }

 private:
  struct Pin {
    PinRecord record;
    std::vector<FileRange> ranges;
    ExtentRefs refs;
  };

  void count(const Pin& pin, bool is_added);

  RefTracker& tracker_;
  std::map<Key, Pin> pins_;
  uint64_t pinned_bytes_ = 0;
  uint64_t changes_ = 0;
};

}  // namespace statecache::store
