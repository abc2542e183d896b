// All the state that only the committer's thread touches: the tree, the evictor, the pins, the retentions,
// the clears, the journal, and the changes that the index has yet to get. It does no I/O and takes no lock of
// its own, so a test can step it with no thread.
#pragma once

#include "store/space/evictor.h"
#include "store/space/pin_table.h"
#include "store/space/retention_table.h"
#include "store/write/journal.h"
#include "store/write/placement.h"

namespace statecache::store {

class Catalog {
 public:
  // It borrows them all.
  Catalog(ExtentMap& map, RemovalHistory& history, const ManifestRegistry& manifests, SpaceBudget& budget,
          RefTracker& refs, SharedCounters& counters, const Settings& settings);

  IndexBatch& batch() { return batch_; }
  ExtentTree& tree() { return tree_; }
  Evictor& evictor() { return evictor_; }
  PinTable& pins() { return pins_; }
  RetentionTable& retentions() { return retentions_; }
  Journal& journal() { return journal_; }
  const Clears& clears() const { return clears_; }

  void configure(const Settings& settings);

  // Whether the tree is still as the placement found it.
  bool can_apply(const Placement& placement) const;
  // Returns the extents that it added. At the limit of manifests, a new one drops the coldest, or fails.
  Result<std::vector<ExtentPtr>> apply(const ModelNamespace& scope, const Placement& placement);
  // As in ExtentTree, with the pins and retentions. The originals' files stay until the index has been
  // synced, since power loss would otherwise leave it with records of files that are gone.
  Removed replace(std::span<const ExtentPtr> originals, const ExtentPtr& copy);
  // How many times replace() has run.
  uint64_t copies() const { return copies_; }
  // Removes those of a put's extents that are still there, tail first.
  void remove_put(const JournalRecord& put, StopReason reason);
  // Starts a generation, and hides what the filter matches.
  Removed clear(const ModelFilter& filter);
  // Starts a generation too. The caller removes the extents.
  void clear_salt(uint64_t mark) { clears_.add_salt(mark); }

  // Before anything is loaded.
  void restore(Clears clears) { clears_ = std::move(clears); }
  void restore(const HighWaterMarks& marks, std::span<const ModelRecord> models);
  // Adds what the index has, unless the tree has known of it before: its record may be out of date then.
  void load(const ExtentGroup& group);
  // The same for the next groups in the index's order.
  void load_page(std::span<const ExtentGroup> groups);
  // The tree is whole, so its totals are true.
  void finish_loading();
  // The index is empty now.
  void begin_rebuild();
  void end_rebuild();
  uint64_t last_file_id() const { return last_file_id_; }

  // Completes the batch, before it is written.
  void end_round();
  void note_index_synced() {
    replaced_.release_last(replaced_.extents().size());
    evictor_.note_index_synced();
  }
  // Whether the pins have changed since the last call, by no operator's command.
  bool take_pins_moved() { return std::exchange(pins_moved_, false); }

 private:
  // A put that builds on the originals of a merge will commit on the copy, so that stays while they are in
  // use.
  struct Merge {
    std::vector<ExtentPtr> originals;
    ExtentRefs copy;
  };

  void note_extent(const Extent& extent);
  Status make_room_for(const ModelNamespace& scope);
  std::vector<ModelNamespace> coldest_manifest(const std::optional<std::string>& namespace_name) const;

  SpaceBudget& budget_;
  RefTracker& refs_;
  SharedCounters& counters_;
  Settings settings_;
  IndexBatch batch_;
  Evictor evictor_;
  ExtentTree tree_;
  PinTable pins_;
  RetentionTable retentions_{evictor_};
  Journal journal_{batch_};
  Clears clears_;
  ExtentRefs replaced_;
  std::vector<Merge> merges_;
  uint64_t copies_ = 0;
  bool pins_moved_ = false;
  uint64_t last_file_id_ = 0;
  std::optional<HighWaterMarks> saved_marks_;
  bool has_totals_ = false;  // high-water marks are written only then, since they vouch for the totals

  bool is_loading_ = true;
  std::optional<Digest> scanned_to_;
  std::set<Digest> known_early_;  // first nodes of extents that the scan hasn't reached yet
};

}  // namespace statecache::store
