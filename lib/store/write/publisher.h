// The commit of a put or an import. It owns no state. Thread-safe.
//
// The writer's thread works out a Placement from the tree as it is, with no lock and whatever I/O that takes.
// The committer checks that the extents which it rests on are still there, and that nobody has taken its
// nodes. If so, it adds the extents and a journal record to the index in one batch. If not, another put came
// first, and the writer works out a new placement that keeps only what that put lacks.
#pragma once

#include "store/write/mover.h"
#include "store/write/new_files.h"

namespace statecache::store {

// What a writer has built on, and what it has added. For one thread at a time.
struct WriteSet {
  ModelNamespace scope;
  Manifest manifest;
  uint64_t generation = 0;  // from before its first look at the tree
  ExtentRefs reused;
  ExtentRefs added;
  uint64_t salt_tag = 0;
};

class Publisher {
 public:
  using Place = std::function<Status(Placement& placement)>;

  // It borrows them all.
  Publisher(const DataDir& dir, ManifestRegistry& manifests, StoredExtents& extents, RefTracker& refs,
            Committer& committer, Syncer& syncer, Mover& mover, DiskHealth& health)
      : dir_(dir),
        manifests_(manifests),
        extents_(extents),
        refs_(refs),
        committer_(committer),
        syncer_(syncer),
        mover_(mover),
        health_(health) {}

  uint64_t generation() const { return committer_.summary().generation; }
  WriteSet begin(ModelNamespace scope, Manifest manifest, uint64_t generation) const {
    return {std::move(scope), std::move(manifest), generation, ExtentRefs(refs_), ExtentRefs(refs_)};
  }

  // `place` may be called more than once. If the index can't be written this fails, but the extents stay,
  // since others may have built on them already.
  Status publish(WriteSet& set, NewFiles& files, int64_t used_us, const Place& place);
  // Returns once what it has added and reused would survive power loss.
  Status sync(const WriteSet& set);

 private:
  const DataDir& dir_;
  ManifestRegistry& manifests_;
  StoredExtents& extents_;
  RefTracker& refs_;
  Committer& committer_;
  Syncer& syncer_;
  Mover& mover_;
  DiskHealth& health_;
};

}  // namespace statecache::store
