// Replaces extents of rows with a new file that has some or all of their nodes. It owns no state.
// Thread-safe.
#pragma once

#include "store/write/new_files.h"

namespace statecache::store {

class ExtentCopier {
 public:
  // It borrows them all.
  ExtentCopier(const DataDir& dir, ManifestRegistry& manifests, StoredExtents& extents, RefTracker& refs,
               FileAllocator& allocator, Committer& committer, Syncer& syncer)
      : dir_(dir),
        manifests_(manifests),
        extents_(extents),
        refs_(refs),
        allocator_(allocator),
        committer_(committer),
        syncer_(syncer) {}

  // `nodes` are all of several consecutive extents, or some of one, in order. Fails with LeaseGone if one of
  // those extents is removed meanwhile. A crash at any step leaves either the originals or the copy.
  Result<Removed> replace_with_copy(std::span<const NodeRef> nodes);

 private:
  const DataDir& dir_;
  ManifestRegistry& manifests_;
  StoredExtents& extents_;
  RefTracker& refs_;
  FileAllocator& allocator_;
  Committer& committer_;
  Syncer& syncer_;
};

}  // namespace statecache::store
