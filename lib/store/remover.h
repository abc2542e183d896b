// What an operator removes. Each object makes one call; other threads' objects wait for it.
#pragma once

#include "store/control.h"
#include "store/parts.h"

namespace statecache::store {

class Remover {
 public:
  explicit Remover(Parts& parts) : parts_(parts), core_(parts.core), turn_(parts.removal_mutex) {}

  // As in Control.
  Result<Removed> evict(const Digest& prefix);
  Result<std::vector<NodeSpan>> eviction_path(const Digest& prefix);
  Result<Removed> evict_from(const Cut& cut, int64_t stored_before_us);
  Result<Removed> evict_matching(const FileFilter& filter);
  Result<Removed> clear(const ModelFilter& filter);

 private:
  // Removes some of what lies below an entry, and at last the entry. For the holder of the tree's lock.
  void remove_some(Entry& top, StopReason reason);
  void remove_subtree(const EntryRef& top);
  Result<Removed> remove_subtrees(const std::vector<EntryRef>& tops);
  void empty_scopes(const ModelFilter& filter);
  Status make_durable();

  Parts& parts_;
  Core& core_;
  std::lock_guard<std::mutex> turn_;
  Removed removed_;
};

}  // namespace statecache::store
