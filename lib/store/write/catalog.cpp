#include "store/write/catalog.h"

#include "store/requests.h"
#include "util/fail.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// About what the index grows by, counting its log.
constexpr uint64_t kIndexBytesPerExtent = 768;
constexpr uint64_t kIndexBytesPerNode = 128;

// Two puts may have brought the same window rows or checkpoint at once.
bool has_equivalent(const Extent& owner, const Extent& attachment) {
  return std::ranges::any_of(owner.tree.attachments, [&](const Extent& other) {
    return other.kind == attachment.kind && other.window == attachment.window &&
           other.tokens.contains(attachment.tokens);
  });
}

// They count as removed, since the put's access still names them.
void drop_duplicates(const Extent& owner, std::vector<ExtentPtr>& attachments) {
  for (const ExtentPtr& attachment : attachments) {
    if (has_equivalent(owner, *attachment)) {
      attachment->refs.mark_removed();
    }
  }
  std::erase_if(attachments, [](const ExtentPtr& each) { return each->refs.is_removed(); });
}

bool adopts_orphans(const ExtentTree& tree, const Placement& placement) {
  const auto is_awaited = [&](const Node& node) { return !tree.orphans_of(node.key).empty(); };
  return std::ranges::any_of(placement.groups(), [&](const auto& group) {
    return group.is_new && std::ranges::any_of(group.rows->nodes, is_awaited);
  });
}

}  // namespace

Catalog::Catalog(ExtentMap& map, RemovalHistory& history, const ManifestRegistry& manifests,
                 SpaceBudget& budget, RefTracker& refs, SharedCounters& counters, const Settings& settings)
    : budget_(budget),
      refs_(refs),
      counters_(counters),
      evictor_(budget, manifests, counters),
      tree_(map, batch_, history, evictor_),
      pins_(refs),
      replaced_(refs) {
  configure(settings);
}

void Catalog::configure(const Settings& settings) {
  settings_ = settings;
  evictor_.configure(settings);
}

bool Catalog::can_apply(const Placement& placement) const {
  const auto is_gone = [](const ExtentPtr& extent) {
    return extent->refs.is_removed() || (extent->model != nullptr && extent->model->is_detached);
  };
  for (size_t group = 0; group < placement.groups().size(); ++group) {
    const auto& [rows, is_new, attachments] = placement.groups()[group];
    if (!is_new && is_gone(rows)) {
      return false;
    }
    for (size_t node = 0; is_new && node < rows->nodes.size(); ++node) {
      const NodeRef holder = tree_.map().find(rows->nodes[node].key);
      if (holder && !placement.may_displace(*holder.extent, group, node)) {
        return false;
      }
    }
  }
  return std::ranges::none_of(placement.relied_on(), is_gone);
}

void Catalog::note_extent(const Extent& extent) {
  last_file_id_ = std::max(last_file_id_, extent.file.id);
  // Generations must keep rising, even if the file that counts them was lost.
  clears_.generation = std::max(clears_.generation, extent.generation);
  if (is_loading_ && extent.kind == ExtentKind::Rows &&
      (!scanned_to_ || extent.nodes[0].key > *scanned_to_)) {
    known_early_.insert(extent.nodes[0].key);
  }
}

Result<std::vector<ExtentPtr>> Catalog::apply(const ModelNamespace& scope, const Placement& placement) {
  if (!placement.groups().empty()) {
    SC_TRY(make_room_for(scope));
  }
  if (tree_.changes().is_watched(scope) && adopts_orphans(tree_, placement)) {
    tree_.changes().restart(scope);
  }
  std::vector<ExtentPtr> added;
  // Tail first, so that a lookup finds all of the new rows or none.
  for (auto group = placement.groups().rbegin(); group != placement.groups().rend(); ++group) {
    std::vector<ExtentPtr> attachments = group->new_attachments;
    if (group->is_new) {
      tree_.add(scope, group->rows, attachments, ExtentTree::Origin::New);
    } else {
      drop_duplicates(*group->rows, attachments);
      tree_.attach(*group->rows, attachments);
    }
    added.insert(added.end(), attachments.rbegin(), attachments.rend());
    if (group->is_new) {
      added.push_back(group->rows);
    }
  }
  std::ranges::reverse(added);
  tree_.changes().note_added(added);
  uint64_t index_bytes = 0;
  for (const ExtentPtr& extent : added) {
    note_extent(*extent);
    index_bytes += kIndexBytesPerExtent + kIndexBytesPerNode * extent->nodes.size();
  }
  budget_.add_overhead(index_bytes);
  if (placement.access) {
    tree_.relink(placement.access->path);
    evictor_.note_put(tree_, *placement.access);
  }
  return added;
}

// The models of the manifest that was used longest ago, among those without a pin.
std::vector<ModelNamespace> Catalog::coldest_manifest(
    const std::optional<std::string>& namespace_name) const {
  constexpr int64_t kPinned = INT64_MAX;
  const ModelFilter candidates{namespace_name};
  std::map<Digest, int64_t> last_uses;
  for (const auto& [scope, model] : tree_.models()) {
    if (candidates.matches(scope)) {
      int64_t& last_use = last_uses[scope.manifest];
      last_use = std::max(last_use, model->pinned_extents > 0 ? kPinned : model->last_used_us);
    }
  }
  const auto coldest = std::ranges::min_element(last_uses, {}, [](const auto& each) { return each.second; });
  std::vector<ModelNamespace> scopes;
  for (const auto& [scope, model] : tree_.models()) {
    if (candidates.matches(scope) && scope.manifest == coldest->first && coldest->second != kPinned) {
      scopes.push_back(scope);
    }
  }
  return scopes;
}

// A tenant gives up only its own, and whether another tenant uses the manifest must make no difference to it.
Status Catalog::make_room_for(const ModelNamespace& scope) {
  const bool is_tenant = !settings_.namespaces.empty();
  // Pins aren't known until the index is loaded. The next new manifest makes up for it.
  if (is_loading_ || (is_tenant ? tree_.models().contains(scope) : tree_.has_manifest(scope.manifest))) {
    return {};
  }
  const auto is_own = [&](const auto& model) { return model.first.namespace_name == scope.namespace_name; };
  while (tree_.manifest_count() >= kMaxManifests &&
         is_at_limit(settings_, std::ranges::count_if(tree_.models(), is_own), tree_.manifest_count(),
                     kMaxManifests)) {
    const auto coldest = coldest_manifest(is_tenant ? std::optional(scope.namespace_name) : std::nullopt);
    if (coldest.empty()) {
      return util::fail(ErrorCode::Busy,
                        "there is room for {} manifests, and each that could give way has a pin",
                        kMaxManifests);
    }
    for (const ModelNamespace& victim : coldest) {
      const Removed removed = tree_.detach(victim);
      counters_.add(&Counters::evicted_files, removed.files);
      counters_.add(&Counters::evicted_bytes, removed.disk_bytes);
    }
  }
  return {};
}

Removed Catalog::replace(std::span<const ExtentPtr> originals, const ExtentPtr& copy) {
  for (const ExtentPtr& original : originals) {
    replaced_.add(original);
    const Usage& usage = original->tree.usage;
    if (usage.last_used_us >= copy->tree.usage.last_used_us) {
      copy->tree.usage = usage;
    }
  }
  note_extent(*copy);
  ++copies_;
  const Removed removed = tree_.replace(originals, copy);
  pins_moved_ |= pins_.replace(originals, copy);
  retentions_.replace(originals, copy);
  if (originals.front()->refs.is_merged()) {
    merges_.push_back({{originals.begin(), originals.end()}, ExtentRefs(refs_)});
    merges_.back().copy.add(copy);
  }
  return removed;
}

void Catalog::remove_put(const JournalRecord& put, StopReason reason) {
  for (auto id = put.extents.rbegin(); id != put.extents.rend(); ++id) {
    if (Extent* extent = tree_.find(*id)) {
      tree_.remove(*extent, reason);
    }
  }
}

Removed Catalog::clear(const ModelFilter& filter) {
  clears_.add(filter);
  std::vector<ModelNamespace> scopes;
  for (const auto& [scope, model] : tree_.models()) {
    if (filter.matches(scope)) {
      scopes.push_back(scope);
    }
  }
  Removed removed;
  for (const ModelNamespace& scope : scopes) {
    removed += tree_.detach(scope);
  }
  return removed;
}

void Catalog::restore(const HighWaterMarks& marks, std::span<const ModelRecord> models) {
  last_file_id_ = marks.file_id;
  clears_.generation = std::max(clears_.generation, marks.generation);
  saved_marks_ = marks;
  has_totals_ = true;
  for (const ModelRecord& model : models) {
    if (clears_.voids(model.scope, model.generation)) {
      batch_.remove_model(model.scope);
    } else {
      tree_.expect(model);
    }
  }
}

void Catalog::load(const ExtentGroup& group) {
  const ExtentRecord& first = group.front();
  if (!is_loading_ || (scanned_to_ && first.node <= *scanned_to_) ||
      !known_early_.insert(first.node).second) {
    return;
  }
  const auto is_taken = [&](const Node& node) { return static_cast<bool>(tree_.map().find(node.key)); };
  const auto is_void = [&](const ExtentRecord& record) {
    return clears_.voids(record.metadata.scope, record.metadata.generation, record.metadata.terms.salt_tag) ||
           !budget_.has_volume(record.volume);
  };
  const bool is_sound = first.metadata.kind == ExtentKind::Rows && !is_void(first) &&
                        std::ranges::none_of(first.nodes, is_taken);
  std::vector<ExtentPtr> extents;
  for (ExtentRecord record : group) {
    last_file_id_ = std::max(last_file_id_, record.file.id);
    if (!is_sound || is_void(record) || (!extents.empty() && record.owner_file_id != first.file.id)) {
      std::erase_if(record.nodes, is_taken);
      batch_.remove_extent(record.id(), record.nodes);
      continue;
    }
    record.usage.last_used_us = std::min(record.usage.last_used_us, evictor_.now_us());
    note_extent(*extents.emplace_back(new Extent(std::move(record))));
  }
  if (is_sound) {
    tree_.add(first.metadata.scope, extents.front(), std::span(extents).subspan(1),
              ExtentTree::Origin::Index);
  }
}

void Catalog::load_page(std::span<const ExtentGroup> groups) {
  for (const ExtentGroup& group : groups) {
    load(group);
  }
  scanned_to_ = std::max(scanned_to_, std::optional(groups.back().front().node));
  known_early_.erase(known_early_.begin(), known_early_.upper_bound(*scanned_to_));
}

void Catalog::finish_loading() {
  is_loading_ = false;
  known_early_.clear();
  tree_.finish_loading();
  if (!std::exchange(has_totals_, true)) {
    batch_.remove_version_1_tokens();
  }
}

void Catalog::begin_rebuild() {
  batch_.clear();
  journal_.begin_rebuild();
}

void Catalog::end_rebuild() {
  journal_.end_rebuild();
  saved_marks_.reset();
}

void Catalog::end_round() {
  std::erase_if(merges_, [](const Merge& merge) {
    return std::ranges::none_of(merge.originals, [](const ExtentPtr& each) { return each->refs.is_used(); });
  });
  tree_.save_totals(clears_.generation);
  const HighWaterMarks marks{last_file_id_, clears_.generation};
  if (has_totals_ && marks != saved_marks_) {
    batch_.set_high_water_marks(marks);
    saved_marks_ = marks;
  }
}

}  // namespace statecache::store
