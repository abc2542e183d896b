// What clients have asked to keep for a while, by name. For one thread, the committer's. A retention holds no
// reference: its extents are only evicted last, and it is never saved.
#pragma once

#include "store/space/evictor.h"

namespace statecache::store {

class RetentionTable {
 public:
  using Key = std::pair<std::string, std::string>;  // a namespace, and a name within it

  explicit RetentionTable(Evictor& evictor) : evictor_(evictor) {}

  // Adds the extents to the retention, or none of them. It never shortens one.
  Status add(const Settings& settings, const Key& key, std::span<const ExtentPtr> extents,
             int64_t expires_us);
  void remove(const Key& key);
  // One step. Returns whether more are due.
  bool remove_expired(int64_t now_us);
  // Gives a copy the retentions of its originals.
  void replace(std::span<const ExtentPtr> originals, const ExtentPtr& copy);

  size_t size() const { return retentions_.size(); }

 private:
  struct Retention {
    int64_t expires_us = 0;
    std::set<ExtentPtr> extents;
    size_t pruned_size = 0;  // when the removed ones were last taken out
  };
  struct Count {
    uint64_t retentions = 0;
    uint64_t files = 0;
  };

  Status check_limits(const Settings& settings, const Key& key, std::span<const ExtentPtr> added) const;
  void insert(const Key& key, Retention& retention, const ExtentPtr& extent);
  void erase_where(const Key& key, Retention& retention, const ExtentTree::Filter& goes);

  Evictor& evictor_;
  std::map<Key, Retention> retentions_;
  std::set<std::pair<int64_t, Key>> by_expiry_;
  std::map<std::string, Count> namespaces_;
  uint64_t files_ = 0;
};

}  // namespace statecache::store
