// The links between extents, and each model's totals. It owns the extents, shows them to readers through the
// ExtentMap, and records each change in an IndexBatch. For one thread, the committer's. It does no I/O.
//
// Links only order eviction and guide an operator's commands. A hit never rests on them: a lookup checks each
// extent against the hash of the whole prefix. So a link may be missing or wrong for a while. An extent whose
// parent is lost waits for any extent with that parent's key, and is evicted first meanwhile.
#pragma once

#include <functional>
#include <set>

#include "store/index/change_log.h"
#include "store/index/clears.h"
#include "store/index/extent_map.h"
#include "store/index/index_batch.h"
#include "store/index/path.h"
#include "store/index/removal_history.h"

namespace statecache::store {

// Long work goes in steps of about this many nodes, so that commits get their turn.
constexpr size_t kNodesPerStep = 1024;

// As the reason for a removal: later lookups answer as if the extent had never been stored.
constexpr StopReason kLeaveNoTrace = StopReason::Diverged;

class ExtentTree {
 public:
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void on_added(Extent& extent) = 0;
    // It gained or lost a branch or an attachment.
    virtual void on_links_changed(Extent& extent) = 0;
    virtual void on_removed(Extent& extent) = 0;
    // A change in the size of the files that the index counts, and the tree hasn't loaded.
    virtual void on_unloaded_bytes(const ModelNamespace& scope, int64_t change) = 0;
  };
  enum class Origin : uint8_t { New, Index };
  using Filter = std::function<bool(const Extent&)>;
  using Models = ChangeLog::Models;

  // It borrows them all.
  ExtentTree(ExtentMap& map, IndexBatch& batch, RemovalHistory& history, Observer& observer);
  ExtentTree(const ExtentTree&) = delete;
  ExtentTree& operator=(const ExtentTree&) = delete;
  ~ExtentTree();

  const ExtentMap& map() const { return map_; }
  const Models& models() const { return models_; }
  const Totals& totals() const { return totals_; }
  // The tree tells it of all but new extents, since a put adds those tail first.
  ChangeLog& changes() { return changes_; }
  size_t manifest_count() const { return models_of_manifest_.size(); }
  bool has_manifest(const Digest& id) const { return models_of_manifest_.contains(id); }

  // Null if it is gone.
  Extent* find(const ExtentId& id) const;
  NodeRef parent_of(const NodeRef& node) const;
  std::vector<NodeRef> children_of(const NodeRef& node) const;
  // The extents that wait for a parent with that key.
  std::vector<ExtentPtr> orphans_of(const Digest& key) const;
  // The prefix of that length, which ends in that node, by the links. Nothing if a part is missing.
  std::optional<Path> path_to(const NodeRef& node, uint64_t tokens) const;

  // Adds an extent of rows. Any extent that has one of its nodes is removed first.
  void add(const ModelNamespace& scope, const ExtentPtr& extent, std::span<const ExtentPtr> attachments,
           Origin origin);
  void attach(Extent& owner, std::span<const ExtentPtr> attachments);
  // Corrects the links along a path that a lookup found by keys.
  void relink(const Path& path);
  // Puts a copy in the place of all of several consecutive extents, or of some nodes of one. What hangs from
  // a node that the copy lacks is removed.
  Removed replace(std::span<const ExtentPtr> originals, const ExtentPtr& copy);

  // Removes an extent and its attachments. Its branches stay, without a parent. `reason` is what later
  // lookups report.
  Removed remove(Extent& extent, StopReason reason);
  // Removes an extent and all below it, leaves first. It stops after about `max_nodes`.
  Removed remove_subtree(Extent& top, StopReason reason, size_t max_nodes);

  // Hides a model's extents from lookups at once, and gives their size. remove_detached() then removes them.
  Removed detach(const ModelNamespace& scope);
  // One step. Returns whether more are left.
  bool remove_detached();
  bool has_detached() const { return !detached_.empty(); }
  // A leaf that no lookup can reach, if there is one that `may_go` accepts.
  Extent* unreachable_leaf(const Filter& may_go);

  // Counts a model's extents before they are loaded.
  void expect(const ModelRecord& record);
  // From now on the totals are those of the extents in the tree.
  void finish_loading();

  // Records an extent again, for its usage.
  void save(const Extent& extent);
  // Records all of a shard's extents, for an index that has lost them.
  void save_shard(size_t shard);
  // Records the totals that have changed, and shows them to readers.
  void save_totals(uint64_t generation);

 private:
  const std::shared_ptr<ModelTree>& model_of(const ModelNamespace& scope);
  void forget_model(const ModelNamespace& scope);
  void take_in(const std::shared_ptr<ModelTree>& model, Extent& extent, Origin origin);
  Removed take_out(Extent& extent, StopReason reason);
  void link(Extent& extent, Extent* parent);
  void unlink(Extent& extent);
  void adopt_orphans(Extent& extent);
  void show_attachments(Extent& extent);
  Extent& next_unreachable_leaf(ModelTree& model);

  ExtentMap& map_;
  IndexBatch& batch_;
  RemovalHistory& history_;
  Observer& observer_;
  Models models_;
  ChangeLog changes_;
  std::map<Digest, size_t> models_of_manifest_;
  std::set<ModelNamespace> changed_models_;
  std::set<std::shared_ptr<ModelTree>> models_with_orphans_;  // or that lately had some
  std::vector<std::shared_ptr<ModelTree>> detached_;
  std::set<std::pair<Digest, Extent*>> orphans_;  // by the parent that each waits for
  Totals totals_;
};

}  // namespace statecache::store
