// Pins prefixes for an operator, and keeps the `pins` file in step with the committer's PinTable. Changes run
// one at a time on its own thread, so that the committer never waits for that file. Thread-safe.
#pragma once

#include "store/write/mover.h"
#include "store/write/syncer.h"

namespace statecache::store {

class PinKeeper {
 public:
  // It borrows them all.
  PinKeeper(const DataDir& dir, const SharedSettings& settings, const ExtentMap& map,
            ManifestRegistry& manifests, Committer& committer, Syncer& syncer, Mover& mover)
      : dir_(dir),
        settings_(settings),
        map_(map),
        manifests_(manifests),
        committer_(committer),
        syncer_(syncer),
        mover_(mover) {}

  // Once the tree is whole, and before anything is evicted.
  Status load();

  // Pins the longest hit of up to `max_tokens` that ends in that node or above it. Pinning it again sets the
  // expiry anew.
  Result<PinRecord> add(const Digest& node, uint64_t max_tokens,
                        std::optional<std::chrono::milliseconds> life);
  // Removes the pins that were made through that node, and returns their count.
  Result<size_t> remove(const Digest& node);
  // Removes those that have expired or lost a file.
  Status sweep();
  // For a new home. A sweep writes the file.
  void note_file_lost() {
    thread_.post([this] { is_unsaved_ = true; });
  }

 private:
  struct Resolved {
    PinRecord record;
    std::vector<FileRange> ranges;
  };

  static Result<Resolved> resolve(const ExtentTree& tree, const std::optional<Manifest>& manifest,
                                  PinRecord record);
  Result<std::optional<Manifest>> manifest_of(const Digest& node);
  void find_moved_nodes(std::vector<PinRecord>& records) const;
  Result<PinRecord> add_now(const PinRecord& wanted);
  Status save();

  const DataDir& dir_;
  const SharedSettings& settings_;
  const ExtentMap& map_;
  ManifestRegistry& manifests_;
  Committer& committer_;
  Syncer& syncer_;
  Mover& mover_;
  bool is_unsaved_ = false;    // for its thread
  util::WorkerThread thread_;  // last, so that it ends first
};

}  // namespace statecache::store
