// Blocks on their way out of a store, as they are stored. Each leaves on its own, whatever extent it lies in,
// so what another store gets doesn't depend on this one's settings. It owns no state. Thread-safe, and any
// call may wait for the disk.
#pragma once

#include "store/recovery/index_loader.h"
#include "store/requests.h"

namespace statecache::store {

// The blocks that a stored prefix needs. Nothing keeps their files, so any may be gone when it is opened.
struct ExportPlan {
  // One block of a file.
  struct Part {
    NodeRef node;  // its first that the prefix has; for an attachment, only its extent counts
    int64_t last_used_us = 0;
  };
  struct WholeBlock {
    Digest end_key{};
    std::vector<Part> rows;
  };

  ModelNamespace scope;
  Manifest manifest;
  std::vector<WholeBlock> blocks;  // none for a keyed block
  std::vector<Part> rest;          // the rows after those, the last window rows and the checkpoint
  bool is_hit = false;             // a lookup would find all of it
  Part last_rows;
};

// A block as if it had a file of its own.
struct ExportedBlock {
  BlockFooter footer;       // its segments adjoin, from offset 0
  std::vector<Range> runs;  // where those bytes lie in the real file, in order

  static ExportedBlock of(BlockFooter stored);
};

class Exporter {
 public:
  // It borrows them all.
  Exporter(const DataDir& dir, const SharedSettings& settings, ManifestRegistry& manifests,
           StoredExtents& extents, IndexLoader& loader, Committer& committer)
      : dir_(dir),
        settings_(settings),
        manifests_(manifests),
        extents_(extents),
        loader_(loader),
        committer_(committer) {}

  // These fail with Busy if a merge has moved a block, so that a new plan would find it.
  // Nothing if some of its rows are gone.
  Result<std::optional<ExportPlan>> plan(const PrefixRef& prefix);
  // Checks all of the block, and drops its file if that is damaged.
  Result<ExportedBlock> verify(const ExportPlan::Part& part);
  Result<VolumeFile> open(const ExportPlan::Part& part) const;
  // These two read no segment. The second gives nothing for a node that isn't stored.
  Result<BlockFooter> footer_of(const ExportPlan::Part& part);
  Result<std::optional<BlockFooter>> footer_of(const Digest& node);

  // Whether that part is still stored, in its own file or in a copy. What was put again since doesn't count.
  bool has(const NodeRef& part) const;
  std::shared_ptr<const Settings> settings() const { return settings_.get(); }

 private:
  Status add_rows(const FileRange& range, ExportPlan::Part part, bool is_keyed, ExportPlan& plan);

  const DataDir& dir_;
  const SharedSettings& settings_;
  ManifestRegistry& manifests_;
  StoredExtents& extents_;
  IndexLoader& loader_;
  Committer& committer_;
};

}  // namespace statecache::store
