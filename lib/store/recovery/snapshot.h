// Copies a running store as it is at one moment. It owns no state. Thread-safe.
#pragma once

#include "store/disk/tier_file.h"
#include "store/recovery/index_loader.h"

namespace statecache::store {

class Snapshotter {
 public:
  // It borrows them all.
  Snapshotter(const DataDir& dir, const TierFile& tier_file, ManifestRegistry& manifests, RefTracker& refs,
              Committer& committer, const std::atomic<bool>& is_stopping)
      : dir_(dir),
        tier_file_(tier_file),
        manifests_(manifests),
        refs_(refs),
        committer_(committer),
        is_stopping_(is_stopping) {}

  // The index must be loaded. Nothing is evicted while it waits to be copied. The directory becomes a store
  // only once the copy is whole.
  Result<Totals> write(const std::string& directory, const Progress& progress);

 private:
  Result<Totals> copy_to(const std::string& path, const Progress& progress);

  const DataDir& dir_;
  const TierFile& tier_file_;
  ManifestRegistry& manifests_;
  RefTracker& refs_;
  Committer& committer_;
  const std::atomic<bool>& is_stopping_;
};

}  // namespace statecache::store
