// Opens feeds, which describe the ChangeLog's extents from their files. It owns no state. Thread-safe. A feed
// reads files on its caller's thread, so a slow reader holds up nobody.
#pragma once

#include "store/read/extent_source.h"
#include "store/requests.h"
#include "store/write/committer.h"

namespace statecache::store {

class Feeds {
 public:
  // It borrows them all, and so do its feeds.
  Feeds(const DataDir& dir, const SharedSettings& settings, const ExtentMap& map, ManifestRegistry& manifests,
        StoredExtents& extents, RefTracker& refs, const NodeLoader& loader, Committer& committer)
      : dir_(dir),
        settings_(settings),
        map_(map),
        manifests_(manifests),
        extents_(extents),
        refs_(refs),
        loader_(loader),
        committer_(committer) {}

  // As in Store.
  Result<std::unique_ptr<Feed>> open(const Caller& caller, std::span<const Digest> manifests,
                                     std::string salt);

 private:
  class OpenFeed;

  const DataDir& dir_;
  const SharedSettings& settings_;
  const ExtentMap& map_;
  ManifestRegistry& manifests_;
  StoredExtents& extents_;
  RefTracker& refs_;
  const NodeLoader& loader_;
  Committer& committer_;
};

}  // namespace statecache::store
