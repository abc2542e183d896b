// The block files that a store's volumes hold. A plain value.
#pragma once

#include <set>
#include <vector>

#include "store/disk/data_dir.h"

namespace statecache::store {

struct ListedFile {
  uint64_t id = 0;
  VolumeId volume = 0;

  auto operator<=>(const ListedFile&) const = default;
};

struct FileListing {
  std::vector<ListedFile> files;  // in order
  std::set<VolumeId> unlisted;    // of several volumes, those that failed

  // It lists them all at once.
  static Result<FileListing> of(const DataDir& dir);
};

// Deletes the file now, on the caller's thread.
Status remove_listed(const DataDir& dir, const ListedFile& file);

}  // namespace statecache::store
