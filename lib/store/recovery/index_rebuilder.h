// Writes the index anew, from the tree and the block files. Lookups and reads go on meanwhile. For one thread
// at a time.
#pragma once

#include <unordered_map>

#include "store/disk/file_ids.h"
#include "store/recovery/file_listing.h"
#include "store/write/committer.h"

namespace statecache::store {

class IndexRebuilder {
 public:
  // It borrows them all.
  IndexRebuilder(const DataDir& dir, const ExtentMap& map, ManifestRegistry& manifests, FooterCache& footers,
                 FileIds& ids, Committer& committer, DiskHealth& health, SharedCounters& counters,
                 const std::atomic<bool>& is_stopping);

  // The files with an id below `adopt_below` that the tree lacks are added to it, or deleted if they are of
  // no use. On a disk that takes no writes the tree is still made whole, and the index follows later.
  Status rebuild(std::string_view why, uint64_t adopt_below);

 private:
  using NodesByEndKey = std::unordered_map<uint64_t, Digest>;

  // A window file that starts before the extent that it is attached to.
  struct Overhang {
    FinishedFile file;
    int64_t used_us = 0;
  };

  Status adopt_all(std::vector<ListedFile> files, NodesByEndKey& nodes);
  Result<std::optional<FinishedFile>> open(const ListedFile& listed) const;
  Result<bool> adopt(const FinishedFile& file, int64_t used_us, NodesByEndKey& nodes,
                     std::vector<Overhang>& overhangs);
  Status share_head(const Overhang& window, NodesByEndKey& nodes, std::vector<Overhang>& overhangs);
  Result<FinishedFile> copy_head(const FinishedFile& window, uint64_t end, uint64_t copy_id) const;
  Status place(const FinishedFile& file, std::span<const Block> blocks, const NodesByEndKey& nodes,
               Placement& placement) const;

  const DataDir& dir_;
  const ExtentMap& map_;
  ManifestRegistry& manifests_;
  StoredExtents extents_;
  FileIds& ids_;
  Committer& committer_;
  DiskHealth& health_;
  SharedCounters& counters_;
  const std::atomic<bool>& is_stopping_;
};

}  // namespace statecache::store
