// The footers of the files that were used last, parsed: their tokens for lookups, and their segment tables
// for reads. Thread-safe. A file is read with no lock held. File ids are never used again, so nothing in it
// goes stale. It keeps no descriptors, which would hold on to the space of deleted files.
#pragma once

#include <list>
#include <unordered_map>

#include "store/disk/block_file.h"
#include "util/mutex.h"

namespace statecache::store {

class FooterCache {
 public:
  using FooterPtr = std::shared_ptr<const Footer>;

  static constexpr uint64_t kMaxBytes = 32 << 20;  // of footers as they are stored

  explicit FooterCache(const DataDir& dir) : dir_(dir) {}

  Result<FooterPtr> get(const Extent& extent);
  // Null unless it is cached.
  FooterPtr find(uint64_t file_id);
  // For a deleted file, whose footer would only take up memory.
  void forget(uint64_t file_id);

 private:
  struct Entry {
    FooterPtr footer;
    uint64_t bytes = 0;
  };

  const DataDir& dir_;
  util::Mutex mutex_;
  std::list<Entry> newest_first_ SC_GUARDED_BY(mutex_);
  std::unordered_map<uint64_t, std::list<Entry>::iterator> by_file_id_ SC_GUARDED_BY(mutex_);
  uint64_t bytes_ SC_GUARDED_BY(mutex_) = 0;
};

}  // namespace statecache::store
