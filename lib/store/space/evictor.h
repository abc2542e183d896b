// Chooses what to evict, and removes it from the tree. For one thread, the committer's. It does no I/O: the
// files that it frees go to the deleter afterwards.
//
// It reports lookups and puts to the eviction policy, and saves the rank that the policy returns on each
// extent. Only leaves are queued, so a prompt loses its tail first, and its checkpoints and window rows
// before the rows under them. A lookup takes its references without telling the evictor. So a victim may turn
// out to be in use; it then leaves the queue, and comes back when its last user lets go. Retained extents
// have queues of their own, which it turns to only when nothing else can go.
//
// When the memory tier runs short, its least valuable leaf is dropped, or is handed to the Mover if it is
// worth a write. An extent goes to the disk together with those above it, so what is on the disk outlives the
// memory.
#pragma once

#include <deque>

#include "eviction/queue.h"
#include "store/disk/file_deleter.h"
#include "store/index/extent_tree.h"
#include "store/index/manifest_registry.h"
#include "store/space/access_log.h"
#include "store/space/space_budget.h"

namespace statecache::store {

class Evictor final : public ExtentTree::Observer {
 public:
  enum class Outcome : uint8_t {
    Done,     // the store is within its limits
    More,     // a step wasn't enough
    Stuck,    // it is over a limit, and nothing more may go
    Moving,   // the memory will have room once the Mover has caught up
    Loading,  // it can't tell leaves yet
  };

  // It borrows them all.
  Evictor(SpaceBudget& budget, const ManifestRegistry& manifests, SharedCounters& counters)
      : budget_(budget), manifests_(manifests), counters_(counters) {}

  void configure(const Settings& settings);
  // Once the tree is whole and the pins are in place.
  void start() { has_started_ = true; }

  void note_lookup(const Access& access);
  void note_put(const ExtentTree& tree, const Access& access);
  // Its last user has let go of an extent that was removed, or was due for eviction.
  void note_released(Extent& extent);

  // For each retention that gains or loses the extent.
  void retain(Extent& extent) { set_retentions(extent, extent.tree.retentions + 1); }
  void stop_retaining(Extent& extent) { set_retentions(extent, extent.tree.retentions - 1); }
  uint64_t retained_bytes(const std::string& namespace_name) const;

  // Each takes one step of about kNodesPerStep. The last two return whether more is due.
  Outcome evict(ExtentTree& tree);
  bool expire(ExtentTree& tree);
  bool save_usage(ExtentTree& tree);

  // Whether the policy takes the extent for a disk. It is then queued for the Mover, with those above it.
  bool offer_to_disk(Extent& extent);
  // The same for a pin or a synced put. Only the write budget can refuse it.
  bool demand_disk(Extent& extent);
  // Queues that one file, for another disk.
  void move_away(Extent& extent);
  bool has_moves() const { return has_started_ && !moves_.empty(); }
  // About that many bytes, parents first. Each must be passed to end_move().
  std::vector<ExtentPtr> take_moves(uint64_t bytes);
  // With a target, its file is there now. The old one is freed once the index is synced. It must not have
  // been removed then.
  void end_move(Extent& extent, std::optional<VolumeId> target);
  void note_index_synced();
  float worth_of(const Extent& extent) { return eviction::worth_of(extent.tree.usage.rank, tracker_); }
  // That the block with that short key, which may be absent, is used again.
  float chance_of(uint64_t key) { return eviction::chance_of(tracker_.rank_of_block(key), tracker_); }

  // The files that nothing refers to any more.
  std::vector<DeadFile> take_dead_files() { return std::exchange(dead_files_, {}); }

  // Microseconds since 1970. Never the same twice, so that it orders uses.
  int64_t now_us();
  uint64_t policy_tick() const { return tracker_.now(); }
  eviction::PolicyState policy_state(const ExtentTree& tree);
  void restore_policy(const ExtentTree& tree, eviction::PolicyState state,
                      const eviction::GhostState& ghosts);
  eviction::GhostState ghost_state() const { return ghosts_.state(); }

  void on_added(Extent& extent) override;
  void on_links_changed(Extent& extent) override;
  void on_removed(Extent& extent) override;
  void on_unloaded_bytes(const ModelNamespace& scope, int64_t change) override;

 private:
  using Queue = eviction::Queue<Extent>;

  using ByTier = std::array<Queue, 2>;

  struct Queues {
    ByTier ordinary;
    ByTier retained;
  };

  Queue& queue_of(const Extent& extent);
  void dequeue(Extent& extent);
  void requeue(Extent& extent);
  void set_retentions(Extent& extent, uint32_t retentions);
  void count_retained(const Extent& extent, bool is_added);
  void set_usage(Extent& extent, const Usage& usage);
  void set_rank(Extent& extent, eviction::EvictionRank rank);
  void apply(const Access& access, std::span<const eviction::EvictionRank> ranks, bool is_put);
  void note_cells(const Access& access, std::span<const eviction::EvictionRank> ranks, int64_t now_us);
  Extent* next_expired();
  void fit_history(const ExtentTree& tree);
  void discount_passed_checkpoints(const Path& path);
  void discount_rows_under(const Extent& victim);
  Extent* least_valuable(ByTier Queues::*kind, eviction::Policy policy, const ExtentTree::Filter& may_go);
  Extent* next_victim(ExtentTree& tree, const ExtentTree::Filter& may_go);
  Extent* next_unretained(ExtentTree& tree, const ExtentTree::Filter& may_go);
  bool is_above_share(const Extent& extent) const;
  void move_with_prefix(Extent& extent);
  void offer_shared_prefix(const Access& access);
  Extent* choose_victim(ExtentTree& tree, const Surplus& surplus);
  void free_if_unused(Extent& extent);

  SpaceBudget& budget_;
  const ManifestRegistry& manifests_;
  SharedCounters& counters_;
  Settings settings_;
  bool has_started_ = false;
  eviction::ReuseTracker tracker_;
  eviction::GhostCaches ghosts_;
  std::map<std::string, Queues, std::less<>> tenant_queues_;  // for the namespaces in the settings
  Queues other_queues_;
  // Queued extents whose put gave them a time to live, by when that ends.
  std::set<std::pair<int64_t, Extent*>> expiring_;
  std::map<std::string, uint64_t> retained_bytes_;  // by namespace
  std::vector<ExtentPtr> unsaved_;
  std::vector<DeadFile> dead_files_;
  std::vector<DeadFile> moved_files_;  // where the synced index still has them
  std::deque<ExtentPtr> moves_;
  int64_t last_now_us_ = 0;
};

}  // namespace statecache::store
