// Reads the index into the tree, while lookups already load the nodes that they need. For one thread at a
// time.
#pragma once

#include <set>

#include "store/syncer.h"

namespace statecache::store {

class Loader {
 public:
  Loader(Core& core, Syncer& syncer) : core_(core), syncer_(syncer) {}

  // Opens the index, and removes the puts that a crash left incomplete. It rebuilds an index that is lost or
  // corrupt. Afterwards lookups are right.
  Status open();

  // Loads the rest, drops entries whose files are missing, and deletes files that no entry has. No put may
  // begin before it has succeeded. After a failure it can be called again.
  Status finish();

 private:
  Status check_unsynced_puts(uint64_t watermark);
  Status load_all();
  Status rebuild_all(std::string_view why);
  // For the holder of the tree's lock.
  bool is_loaded(const Digest& node) const;
  void load_group(const EntryGroup& group);

  Core& core_;
  Syncer& syncer_;
  bool complete_ = false;
  bool must_rebuild_ = false;
  // What the index says of a node is out of date once it has been loaded. Under the tree's lock.
  std::optional<Digest> scanned_to_;
  std::set<Digest> loaded_early_;
};

}  // namespace statecache::store
