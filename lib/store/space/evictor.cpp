#include "store/space/evictor.h"

#include "store/requests.h"
#include "util/clock.h"

namespace statecache::store {
namespace {

using eviction::EvictionRank;

// The policy queues no more than this, so that a synced put needn't wait long behind it.
constexpr uint64_t kMaxMovingBytes = 1 << 30;
constexpr size_t kMaxMovesAtOnce = 256;

bool is_on_disk(const Extent& extent) {
  return !extent.is_in_memory();
}

bool is_bound_for_disk(const Extent& extent) {
  return is_on_disk(extent) || extent.tree.is_moving;
}

// Of the extent and those above it.
uint64_t bytes_to_move(const Extent& extent) {
  uint64_t bytes = 0;
  for (const Extent* above = &extent; above != nullptr && !is_bound_for_disk(*above);
       above = above->tree.parent) {
    bytes += above->disk_bytes();
  }
  return bytes;
}

bool any_extent(const Extent&) {
  return true;
}

const std::string& namespace_of(const Extent& extent) {
  return extent.model->scope.namespace_name;
}

int64_t expiry_of(const Extent& extent) {
  const uint64_t life_ms = std::min<uint64_t>(extent.terms.time_to_live_ms, kMaxTimeToLive.count());
  return extent.tree.usage.last_used_us + static_cast<int64_t>(life_ms) * 1000;
}

size_t cost_of(const Extent& extent) {
  return std::max<size_t>(extent.nodes.size(), 1);
}

// Whether prompts part at the node with that position, given that one of them goes on.
bool is_fork(const PathStep& step, uint64_t position) {
  const NodeRef node = step.node_at(position);
  size_t ways = node.index + 1 < node.extent->nodes.size() ? 1 : 0;
  for (const Extent& branch : node.extent->tree.branches) {
    if (branch.tree.parent_key == node.key() && ++ways > 1) {
      return true;
    }
  }
  return step.tokens.end < node.tokens().end;
}

}  // namespace

int64_t Evictor::now_us() {
  last_now_us_ = std::max(last_now_us_ + 1, util::now_us());
  return last_now_us_;
}

Evictor::Queue& Evictor::queue_of(const Extent& extent) {
  const auto found = tenant_queues_.find(namespace_of(extent));
  Queues& queues = found == tenant_queues_.end() ? other_queues_ : found->second;
  return (extent.tree.retentions > 0 ? queues.retained : queues.ordinary)[extent.is_in_memory() ? 1 : 0];
}

void Evictor::dequeue(Extent& extent) {
  if (std::exchange(extent.tree.is_queued, false)) {
    queue_of(extent).erase(extent, extent.tree.usage.rank, extent.tree.usage.last_used_us);
    if (extent.terms.time_to_live_ms > 0) {
      expiring_.erase({expiry_of(extent), &extent});
    }
  }
}

void Evictor::requeue(Extent& extent) {
  if (extent.refs.is_removed() || !extent.is_leaf() || extent.tree.is_moving) {
    dequeue(extent);
  } else if (!std::exchange(extent.tree.is_queued, true)) {
    queue_of(extent).insert(extent, extent.tree.usage.rank, extent.tree.usage.last_used_us);
    if (extent.terms.time_to_live_ms > 0) {
      expiring_.emplace(expiry_of(extent), &extent);
    }
  }
}

void Evictor::configure(const Settings& settings) {
  settings_ = settings;
  ghosts_.configure(settings.capacity_bytes, settings.memory_bytes, settings.eviction);
  std::vector<Extent*> moved;
  const auto take_all = [&](const Queues& queues) {
    for (const ByTier* kind : {&queues.ordinary, &queues.retained}) {
      for (const Queue& queue : *kind) {
        while (Extent* extent = queue.longest_unused()) {
          dequeue(*extent);
          moved.push_back(extent);
        }
      }
    }
  };
  for (auto queue = tenant_queues_.begin(); queue != tenant_queues_.end();) {
    if (settings.namespaces.contains(queue->first)) {
      ++queue;
    } else {
      take_all(queue->second);
      queue = tenant_queues_.erase(queue);
    }
  }
  if (tenant_queues_.size() < settings.namespaces.size()) {
    take_all(other_queues_);
    for (const auto& [name, quota] : settings.namespaces) {
      tenant_queues_.try_emplace(name);
    }
  }
  for (Extent* extent : moved) {
    requeue(*extent);
  }
}

void Evictor::on_added(Extent& extent) {
  tracker_.catch_up(extent.tree.usage.rank.tick);
  budget_.add_file(namespace_of(extent), extent.volume, extent.disk_bytes());
  requeue(extent);
}

// A put that didn't fit the memory may build on what is there. A new child is the last.
void Evictor::on_links_changed(Extent& extent) {
  const auto ends_on_disk = [](const ExtentList& list) {
    return !list.empty() && is_bound_for_disk(list.back());
  };
  if (!is_bound_for_disk(extent) && !extent.model->is_detached &&
      (ends_on_disk(extent.tree.branches) || ends_on_disk(extent.tree.attachments))) {
    move_with_prefix(extent);
  }
  requeue(extent);
}

void Evictor::on_removed(Extent& extent) {
  dequeue(extent);
  if (extent.tree.retentions > 0) {
    count_retained(extent, false);
  }
  free_if_unused(extent);
}

uint64_t Evictor::retained_bytes(const std::string& namespace_name) const {
  const auto found = retained_bytes_.find(namespace_name);
  return found == retained_bytes_.end() ? 0 : found->second;
}

void Evictor::count_retained(const Extent& extent, bool is_added) {
  uint64_t& bytes = retained_bytes_[namespace_of(extent)];
  bytes = is_added ? bytes + extent.disk_bytes() : bytes - extent.disk_bytes();
  if (bytes == 0) {
    retained_bytes_.erase(namespace_of(extent));
  }
}

void Evictor::set_retentions(Extent& extent, uint32_t retentions) {
  if (!extent.refs.is_removed() && (retentions > 0) != (extent.tree.retentions > 0)) {
    count_retained(extent, retentions > 0);
  }
  dequeue(extent);
  extent.tree.retentions = retentions;
  requeue(extent);
}

void Evictor::on_unloaded_bytes(const ModelNamespace& scope, int64_t change) {
  budget_.adjust_unloaded(scope.namespace_name, change);
}

void Evictor::free_if_unused(Extent& extent) {
  if (!extent.refs.is_used() && !std::exchange(extent.tree.is_freed, true)) {
    budget_.free_file(namespace_of(extent), extent.volume, extent.disk_bytes());
    dead_files_.push_back({extent.volume, extent.file.id, extent.disk_bytes()});
  }
}

void Evictor::note_released(Extent& extent) {
  if (extent.refs.is_removed()) {
    free_if_unused(extent);
  } else {
    extent.refs.stop_awaiting();
    requeue(extent);
  }
}

void Evictor::set_usage(Extent& extent, const Usage& usage) {
  dequeue(extent);
  extent.tree.usage = usage;
  requeue(extent);
  if (!std::exchange(extent.tree.has_unsaved_usage, true)) {
    unsaved_.emplace_back(&extent);
  }
}

void Evictor::set_rank(Extent& extent, EvictionRank rank) {
  set_usage(extent, {extent.tree.usage.last_used_us, extent.tree.usage.uses, rank});
}

bool Evictor::save_usage(ExtentTree& tree) {
  for (size_t nodes = 0; nodes < kNodesPerStep && !unsaved_.empty(); unsaved_.pop_back()) {
    Extent& extent = *unsaved_.back();
    extent.tree.has_unsaved_usage = false;
    if (!extent.is_gone()) {
      tree.save(extent);
      nodes += cost_of(extent);
    }
  }
  return !unsaved_.empty();
}

void Evictor::note_cells(const Access& access, std::span<const EvictionRank> ranks, int64_t now_us) {
  // Long enough for a checkpoint to count as it does in a chat.
  constexpr uint64_t kTypicalTokens = 1024;
  if (!access.manifest || access.cells.empty()) {
    return;
  }
  const auto size = access.manifest->size(kTypicalTokens);
  eviction::GhostCaches::Use use{.cells = access.cells, .ranks = ranks, .now_us = now_us};
  use.nominal_token_bytes = use.token_bytes =
      size ? static_cast<double>(size->stored_bytes) / kTypicalTokens : 0;
  if (const ModelTree* model = access.uses.empty() ? nullptr : access.uses.front().extent->model.get();
      model != nullptr && model->loaded.tokens > 0) {
    use.token_bytes =
        static_cast<double>(model->loaded.disk_bytes) / static_cast<double>(model->loaded.tokens);
  }
  if (const std::chrono::microseconds life = time_to_live_in(settings_, access.namespace_name);
      life.count() > 0) {
    use.expired_us = now_us - life.count();
  }
  ghosts_.note(use, tracker_);
  counters_.with([&](Counters& counters) {
    counters.ghosts = ghosts_.counts();
    counters.ghost_capacity_bytes = settings_.capacity_bytes;
    counters.ghost_bytes = ghosts_.held_bytes();
  });
}

void Evictor::apply(const Access& access, std::span<const EvictionRank> ranks, bool is_put) {
  const int64_t now = now_us();
  note_cells(access, ranks, now);
  for (const Access::Use& use : access.uses) {
    Extent& extent = *use.extent;
    if (extent.refs.is_removed()) {
      continue;
    }
    Usage usage = extent.tree.usage;
    usage.rank = {ranks[use.key].tick, ranks[use.key].access_class, use.discount_log2};
    if (use.is_hit) {
      usage.last_used_us = extent.model->last_used_us = now;
      // A request that hit has been counted by its lookup.
      usage.uses += usage.uses < (is_put ? 1 : UINT32_MAX) ? 1 : 0;
    }
    set_usage(extent, usage);
  }
}

// The history is saved beside the index, so a small store gets a small one.
void Evictor::fit_history(const ExtentTree& tree) {
  tracker_.fit(tree.totals().blocks,
               std::min<uint64_t>(settings_.capacity_bytes >> 14, eviction::ReuseTracker::kUsualHistory));
}

eviction::PolicyState Evictor::policy_state(const ExtentTree& tree) {
  fit_history(tree);
  return tracker_.state();
}

void Evictor::restore_policy(const ExtentTree& tree, eviction::PolicyState state,
                             const eviction::GhostState& ghosts) {
  fit_history(tree);
  tracker_.restore(std::move(state));
  for (const eviction::Ghost& ghost : ghosts.ghosts) {
    tracker_.catch_up(ghost.rank.tick);
  }
  ghosts_.restore(ghosts);
  counters_.add(&Counters::ghost_bytes, ghosts_.held_bytes());
}

void Evictor::note_lookup(const Access& access) {
  apply(access, tracker_.note_lookup({access.keys, access.stored, access.ends_short}), false);
  offer_shared_prefix(access);
}

// A popular prefix would otherwise stay in memory for good, and be lost with it.
void Evictor::offer_shared_prefix(const Access& access) {
  for (auto use = access.uses.rbegin(); use != access.uses.rend() && settings_.memory_bytes > 0; ++use) {
    Extent& extent = *use->extent;
    if (has_started_ && !is_bound_for_disk(extent) && !extent.refs.is_removed() &&
        eviction::is_widely_shared(extent.tree.usage.rank.access_class) && !offer_to_disk(extent)) {
      return;
    }
  }
}

void Evictor::move_away(Extent& extent) {
  dequeue(extent);
  extent.tree.is_moving = true;
  budget_.begin_move(extent.volume, extent.disk_bytes());
  moves_.emplace_back(&extent);
}

void Evictor::move_with_prefix(Extent& extent) {
  const auto first = static_cast<ptrdiff_t>(moves_.size());
  for (Extent* above = &extent; above != nullptr && !is_bound_for_disk(*above); above = above->tree.parent) {
    move_away(*above);
  }
  std::reverse(moves_.begin() + first, moves_.end());
}

bool Evictor::offer_to_disk(Extent& extent) {
  const uint64_t bytes = bytes_to_move(extent);
  const std::optional<bool> has_room = budget_.disks_have_room(bytes);
  if (!has_room || extent.model->is_detached) {
    return false;
  }
  // What a client retains, or what a tenant's reserved share covers, needn't compete.
  const bool is_owed = extent.tree.retentions > 0 || !is_above_share(extent);
  if (!*has_room && !is_owed) {
    const Extent* least = least_valuable(&Queues::ordinary, settings_.eviction, [&](const Extent& other) {
      return is_on_disk(other) && is_above_share(other);
    });
    if (least == nullptr ||
        !eviction::is_worth_a_write(settings_.eviction, worth_of(extent), worth_of(*least))) {
      return false;
    }
  }
  if (budget_.limits_writes() &&
      !budget_.may_write(
          bytes, extent.tree.retentions > 0 ? 1 : eviction::chance_of(extent.tree.usage.rank, tracker_))) {
    return false;
  }
  move_with_prefix(extent);
  return true;
}

bool Evictor::demand_disk(Extent& extent) {
  if (const uint64_t bytes = bytes_to_move(extent); bytes > 0 && !budget_.may_write(bytes, std::nullopt)) {
    return false;
  }
  move_with_prefix(extent);
  return true;
}

void Evictor::note_index_synced() {
  dead_files_.insert(dead_files_.end(), moved_files_.begin(), moved_files_.end());
  moved_files_.clear();
}

std::vector<ExtentPtr> Evictor::take_moves(uint64_t bytes) {
  std::vector<ExtentPtr> taken;
  for (; has_started_ && !moves_.empty() && bytes > 0 && taken.size() < kMaxMovesAtOnce; moves_.pop_front()) {
    bytes = minus(bytes, moves_.front()->disk_bytes());
    taken.push_back(moves_.front());
  }
  return taken;
}

void Evictor::end_move(Extent& extent, std::optional<VolumeId> target) {
  const VolumeId from = extent.volume;
  budget_.end_move(from, target, extent.disk_bytes());
  if (target) {
    extent.volume = *target;
    moved_files_.push_back({from, extent.file.id, extent.disk_bytes()});
    counters_.add(&Counters::moved_bytes, extent.disk_bytes());
  }
  extent.tree.is_moving = false;
  requeue(extent);
}

void Evictor::note_put(const ExtentTree& tree, const Access& access) {
  fit_history(tree);
  apply(access, tracker_.note_put({access.keys, access.stored, access.ends_short}), true);
  if (!access.path.empty() && access.uses.back().extent->kind == ExtentKind::Checkpoint) {
    discount_passed_checkpoints(access.path);
  }
}

// A conversation that has resumed from a checkpoint and saved a later one seldom comes back to the earlier
// ones. Those at a fork, or that several have resumed from, are another matter.
void Evictor::discount_passed_checkpoints(const Path& path) {
  const uint64_t last_node_begin = path.steps.back().last_node().tokens().begin;
  std::vector<std::pair<const PathStep*, Extent*>> passed;
  for (const PathStep& step : path.steps) {
    for (Extent& attachment : step.extent->tree.attachments) {
      const uint64_t length = attachment.tokens.end;
      if (attachment.kind == ExtentKind::Checkpoint && length <= std::min(step.tokens.end, last_node_begin)) {
        passed.emplace_back(&step, &attachment);
      }
    }
  }
  std::ranges::sort(passed, std::greater(), [](const auto& each) { return each.second->tokens.end; });
  bool has_resumed = false;
  for (const auto& [step, checkpoint] : passed) {
    const Usage& usage = checkpoint->tree.usage;
    has_resumed |= usage.uses > 1;
    if (has_resumed && usage.uses <= 2 && usage.rank.discount_log2 < eviction::kMaxDiscountLog2 &&
        !is_fork(*step, checkpoint->tokens.end - 1)) {
      set_rank(*checkpoint, {usage.rank.tick, usage.rank.access_class, eviction::kMaxDiscountLog2});
    }
  }
}

// The rows under a checkpoint can't be read without it, and so go next.
void Evictor::discount_rows_under(const Extent& victim) {
  Extent* rows = victim.tree.parent;
  if (rows == nullptr || (victim.kind != ExtentKind::Checkpoint &&
                          victim.tree.usage.rank.discount_log2 != eviction::kWorthless)) {
    return;
  }
  const auto is_other = [&](const Extent& extent) {
    return &extent != &victim && extent.kind != ExtentKind::Window;
  };
  const auto manifest = manifests_.find_cached(rows->model->scope.manifest);
  if (manifest && std::ranges::none_of(rows->tree.branches, is_other) &&
      std::ranges::none_of(rows->tree.attachments, is_other) &&
      model::last_length_without_checkpoint(*manifest, rows->tokens.end) <= rows->tokens.begin) {
    const EvictionRank worthless{rows->tree.usage.rank.tick, 0, eviction::kWorthless};
    set_rank(*rows, worthless);
    for (Extent& window : rows->tree.attachments) {
      set_rank(window, worthless);
    }
  }
}

// A queue is passed over if `may_go` refuses its next extent.
Extent* Evictor::least_valuable(ByTier Queues::*kind, eviction::Policy policy,
                                const ExtentTree::Filter& may_go) {
  Queue::Choice best = Queue::kNoChoice;
  const auto consider = [&](const ByTier& queues) {
    for (const Queue& queue : queues) {
      if (const Queue::Choice choice = queue.choose(policy, tracker_);
          choice < best && may_go(*std::get<Extent*>(choice))) {
        best = choice;
      }
    }
  };
  consider(other_queues_.*kind);
  for (const auto& [name, queues] : tenant_queues_) {
    consider(queues.*kind);
  }
  return std::get<Extent*>(best);
}

Extent* Evictor::next_unretained(ExtentTree& tree, const ExtentTree::Filter& may_go) {
  Extent* unreachable = tree.unreachable_leaf(may_go);
  return unreachable != nullptr ? unreachable : least_valuable(&Queues::ordinary, settings_.eviction, may_go);
}

Extent* Evictor::next_victim(ExtentTree& tree, const ExtentTree::Filter& may_go) {
  Extent* unretained = next_unretained(tree, may_go);
  return unretained != nullptr ? unretained : least_valuable(&Queues::retained, settings_.eviction, may_go);
}

bool Evictor::is_above_share(const Extent& extent) const {
  return settings_.namespaces.empty() || budget_.may_lose(namespace_of(extent), extent.disk_bytes());
}

Extent* Evictor::choose_victim(ExtentTree& tree, const Surplus& surplus) {
  const auto may_go = [&](const Extent& extent) { return is_above_share(extent); };
  const auto may_leave_disk = [&](const Extent& extent) { return is_on_disk(extent) && may_go(extent); };
  for (const std::string& name : surplus.over_quota) {
    if (Extent* own = next_victim(tree, [&](const Extent& extent) { return namespace_of(extent) == name; })) {
      return own;
    }
  }
  if (Extent* on_disk = surplus.is_disk_overfull ? next_victim(tree, may_leave_disk) : nullptr) {
    return on_disk;
  }
  // What is on the disk may have to wait for its tail in memory. The memory makes its own room.
  const bool is_overfull =
      surplus.is_disk_overfull || (surplus.is_common_overfull && !surplus.is_memory_short);
  if (Extent* common = is_overfull ? next_victim(tree, may_go) : nullptr) {
    return common;
  }
  if (surplus.is_over_capacity && !surplus.is_memory_short) {
    return next_victim(tree, any_extent);
  }
  // Evicting ahead never frees more than the headroom, and spares the latest put, which may fill the store.
  Extent* ahead = surplus.headroom_lacking > 0 ? next_unretained(tree, may_leave_disk) : nullptr;
  return ahead != nullptr && ahead->disk_bytes() <= surplus.headroom_lacking &&
                 ahead->tree.usage.rank.tick < tracker_.now()
             ? ahead
             : nullptr;
}

Evictor::Outcome Evictor::evict(ExtentTree& tree) {
  if (!has_started_) {
    return Outcome::Loading;
  }
  Outcome outcome = Outcome::More;
  Removed removed;
  for (size_t nodes = 0; nodes < kNodesPerStep;) {
    const Surplus surplus = budget_.surplus();
    Extent* victim = choose_victim(tree, surplus);
    if (victim == nullptr && surplus.is_memory_short && surplus.moving_bytes < kMaxMovingBytes) {
      victim = tree.unreachable_leaf([](const Extent& extent) { return !is_bound_for_disk(extent); });
      if (victim == nullptr) {
        victim = next_victim(tree, [](const Extent& extent) { return !is_bound_for_disk(extent); });
        if (victim != nullptr && offer_to_disk(*victim)) {
          nodes += cost_of(*victim);
          continue;
        }
      }
    }
    if (victim == nullptr) {
      outcome = surplus.moving_bytes > 0 ? Outcome::Moving
                : surplus.is_due()       ? Outcome::Stuck
                                         : Outcome::Done;
      break;
    }
    nodes += cost_of(*victim);
    if (!victim->refs.remove_if_unused()) {
      dequeue(*victim);
    } else if (victim->model->is_detached) {
      tree.remove(*victim, kLeaveNoTrace);
    } else {
      discount_rows_under(*victim);
      removed += tree.remove(*victim, StopReason::Evicted);
    }
  }
  if (removed.files > 0) {
    counters_.add(&Counters::evicted_files, removed.files);
    counters_.add(&Counters::evicted_bytes, removed.disk_bytes);
  }
  return outcome;
}

Extent* Evictor::next_expired() {
  const int64_t now = now_us();
  if (!expiring_.empty() && expiring_.begin()->first <= now) {
    return expiring_.begin()->second;
  }
  const auto has_expired = [&](const Extent& extent) {
    const std::chrono::microseconds life = time_to_live_in(settings_, namespace_of(extent));
    return life.count() > 0 && extent.tree.usage.last_used_us <= now - life.count();
  };
  Extent* oldest = least_valuable(&Queues::ordinary, eviction::Policy::Lru, has_expired);
  // A time to live is the operator's promise, which no client may lengthen.
  return oldest != nullptr ? oldest : least_valuable(&Queues::retained, eviction::Policy::Lru, has_expired);
}

bool Evictor::expire(ExtentTree& tree) {
  for (size_t nodes = 0; nodes < kNodesPerStep;) {
    Extent* oldest = next_expired();
    if (oldest == nullptr) {
      return false;
    }
    nodes += cost_of(*oldest);
    if (oldest->refs.remove_if_unused()) {
      counters_.add(&Counters::expired_files);
      tree.remove(*oldest, StopReason::Expired);
    } else {
      dequeue(*oldest);
    }
  }
  return true;
}

}  // namespace statecache::store
