// Takes a store from whatever a crash left to one that serves. For one thread at a time.
//
// open() does the least that makes lookups and puts right. An index that is missing, corrupt or behind the
// `synced` file is rebuilt from the files' footers. Otherwise only the puts beyond its watermark are in
// doubt: their files are read in full, and a put with a bad one is removed. The totals come from the index,
// so nothing else has to be read yet.
//
// finish() does the rest in the background. It loads every extent, drops those whose file is missing, and
// deletes the files that no extent has, apart from those that puts have begun since the start.
#pragma once

#include "store/recovery/index_loader.h"
#include "store/recovery/index_rebuilder.h"

namespace statecache::store {

class Recovery {
 public:
  // It borrows them all.
  Recovery(const DataDir& dir, const Database& database, const ExtentMap& map, FileIds& ids,
           Committer& committer, IndexLoader& loader, IndexRebuilder& rebuilder, DiskHealth& health,
           SharedCounters& counters)
      : dir_(dir),
        index_(database),
        map_(map),
        ids_(ids),
        committer_(committer),
        loader_(loader),
        rebuilder_(rebuilder),
        health_(health),
        counters_(counters) {}

  Status open();
  // Whether the store may serve before finish(). An index of version 1, for one, has no totals.
  bool has_totals() const { return has_totals_; }
  // After a failure it can be called again.
  Status finish();

 private:
  Status open_index();
  Status check_unsynced_puts(uint64_t watermark);
  Status reconcile_files();
  Status rebuild(std::string_view why);

  const DataDir& dir_;
  const IndexReader index_;
  const ExtentMap& map_;
  FileIds& ids_;
  Committer& committer_;
  IndexLoader& loader_;
  IndexRebuilder& rebuilder_;
  DiskHealth& health_;
  SharedCounters& counters_;
  bool has_totals_ = false;
  bool is_tree_whole_ = false;
  uint64_t first_new_file_id_ = UINT64_MAX;  // of the puts since the start
};

}  // namespace statecache::store
