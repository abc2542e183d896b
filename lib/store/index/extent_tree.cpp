#include "store/index/extent_tree.h"

namespace statecache::store {
namespace {

Extent& first_leaf(Extent& top) {
  Extent* extent = &top;
  while (!extent->is_leaf()) {
    extent = &(extent->tree.branches.empty() ? extent->tree.attachments : extent->tree.branches).front();
  }
  return *extent;
}

Totals totals_of(const ModelTree& model) {
  return Totals(model.loaded) += model.unloaded;
}

// The nodes at which a lookup can miss the extent.
std::span<const Node> entry_nodes(const Extent& extent) {
  return std::span(extent.nodes).first(extent.is_batch() ? extent.nodes.size() : 1);
}

// The node that holds an attachment's last token.
const Digest& node_of_attachment(const Extent& attachment) {
  const Extent& owner = *attachment.tree.parent;
  return owner.nodes[std::min<size_t>(owner.node_at(attachment.tokens.end - 1), owner.nodes.size() - 1)].key;
}

// Unlinks a subtree and gives up the tree's references to it, without recursion: it may be very deep.
void dispose(Extent& top) {
  for (Extent* from = &top; from != nullptr;) {
    Extent& leaf = first_leaf(*from);
    from = leaf.tree.parent;
    leaf.unlink();
    intrusive_ptr_release(&leaf);
  }
}

}  // namespace

ExtentTree::ExtentTree(ExtentMap& map, IndexBatch& batch, RemovalHistory& history, Observer& observer)
    : map_(map), batch_(batch), history_(history), observer_(observer) {}

ExtentTree::~ExtentTree() {
  for (const auto& [scope, model] : models_) {
    model->unreachable.splice(model->unreachable.end(), model->roots);
    detached_.push_back(model);
  }
  for (const auto& model : detached_) {
    while (!model->unreachable.empty()) {
      dispose(model->unreachable.front());
    }
  }
}

Extent* ExtentTree::find(const ExtentId& id) const {
  const NodeRef node = map_.find(id.node);
  if (!node || node.extent->file.id == id.file_id) {
    return node.extent.get();
  }
  for (Extent& attachment : node.extent->tree.attachments) {
    if (attachment.file.id == id.file_id) {
      return &attachment;
    }
  }
  return nullptr;
}

NodeRef ExtentTree::parent_of(const NodeRef& node) const {
  const Extent& extent = *node.extent;
  if (node.index > 0) {
    return extent.chaining == Chaining::LooseBlocks ? NodeRef() : NodeRef{node.extent, node.index - 1};
  }
  return extent.tree.parent == nullptr ? NodeRef() : map_.find(extent.tree.parent_key);
}

std::vector<NodeRef> ExtentTree::children_of(const NodeRef& node) const {
  std::vector<NodeRef> children;
  if (node.extent->chaining != Chaining::LooseBlocks && node.index + 1 < node.extent->nodes.size()) {
    children.push_back({node.extent, node.index + 1});
  }
  for (Extent& branch : node.extent->tree.branches) {
    if (branch.tree.parent_key == node.key()) {
      children.push_back({&branch, 0});
    }
  }
  return children;
}

std::vector<ExtentPtr> ExtentTree::orphans_of(const Digest& key) const {
  std::vector<ExtentPtr> found;
  for (auto orphan = orphans_.lower_bound({key, nullptr}); orphan != orphans_.end() && orphan->first == key;
       ++orphan) {
    found.emplace_back(orphan->second);
  }
  return found;
}

std::optional<Path> ExtentTree::path_to(const NodeRef& node, uint64_t tokens) const {
  if (!node || tokens <= node.tokens().begin || tokens > node.tokens().end) {
    return std::nullopt;
  }
  Path path;
  Extent* extent = node.extent.get();
  for (uint64_t reach = tokens; reach > 0; reach = extent->tokens.begin, extent = extent->tree.parent) {
    if (extent == nullptr ||
        (!extent->is_batch() && (reach <= extent->tokens.begin || reach > extent->tokens.end))) {
      return std::nullopt;
    }
    path.steps.push_back({{extent, {extent->tokens.begin, reach}, extent->is_batch() ? node.index : 0},
                          map_.attachments_of(*extent)});
  }
  std::ranges::reverse(path.steps);
  return path;
}

const std::shared_ptr<ModelTree>& ExtentTree::model_of(const ModelNamespace& scope) {
  std::shared_ptr<ModelTree>& model = models_[scope];
  if (model == nullptr) {
    model = std::make_shared<ModelTree>(scope);
    ++models_of_manifest_[scope.manifest];
  }
  return model;
}

void ExtentTree::forget_model(const ModelNamespace& scope) {
  if (--models_of_manifest_[scope.manifest] == 0) {
    models_of_manifest_.erase(scope.manifest);
  }
  batch_.remove_model(scope);
  map_.set_totals(scope, {});
  models_.erase(scope);
}

void ExtentTree::take_in(const std::shared_ptr<ModelTree>& model, Extent& extent, Origin origin) {
  intrusive_ptr_add_ref(&extent);
  extent.model = model;
  model->last_used_us = std::max(model->last_used_us, extent.tree.usage.last_used_us);
  const Totals own = extent.totals();
  const uint64_t unloaded_bytes = model->unloaded.disk_bytes;
  totals_ -= totals_of(*model);
  model->loaded += own;
  if (origin == Origin::Index) {
    model->unloaded -= own;
  } else {
    changed_models_.insert(model->scope);
  }
  totals_ += totals_of(*model);
  observer_.on_added(extent);
  if (model->unloaded.disk_bytes < unloaded_bytes) {
    observer_.on_unloaded_bytes(model->scope,
                                -static_cast<int64_t>(unloaded_bytes - model->unloaded.disk_bytes));
  }
}

// It has no branch and no attachment.
Removed ExtentTree::take_out(Extent& extent, StopReason reason) {
  const ExtentPtr last_reference(&extent, false);
  extent.refs.mark_removed();
  if (reason != kLeaveNoTrace && extent.kind != ExtentKind::Rows) {
    history_.add(node_of_attachment(extent), extent.kind, extent.tokens.end, reason);
  } else if (reason != kLeaveNoTrace && !extent.is_batch()) {
    history_.add(extent, reason);
  } else if (reason != kLeaveNoTrace) {
    for (const Node& node : extent.nodes) {
      history_.add(node.key, extent.kind, node.end, reason);
    }
  }
  if (extent.kind == ExtentKind::Rows) {
    map_.erase(extent);
  }
  ModelTree& model = *extent.model;
  if (model.cursor == &extent) {
    model.cursor = extent.tree.parent;
  }
  unlink(extent);
  if (!model.is_detached) {
    const Totals own = extent.totals();
    model.loaded -= own;
    totals_ -= own;
    changed_models_.insert(model.scope);
  }
  changes_.note_removed(extent);
  observer_.on_removed(extent);
  return {1, extent.disk_bytes()};
}

void ExtentTree::link(Extent& extent, Extent* parent) {
  extent.tree.parent = parent;
  ModelTree& model = *extent.model;
  if (parent != nullptr) {
    (extent.kind == ExtentKind::Rows ? parent->tree.branches : parent->tree.attachments).push_back(extent);
    observer_.on_links_changed(*parent);
  } else if (model.is_detached) {
    model.unreachable.push_back(extent);
  } else if (extent.tree.parent_key == Digest{}) {
    model.roots.push_back(extent);
  } else {
    model.unreachable.push_back(extent);
    orphans_.emplace(extent.tree.parent_key, &extent);
    models_with_orphans_.insert(extent.model);
  }
}

void ExtentTree::unlink(Extent& extent) {
  extent.unlink();
  if (Extent* parent = std::exchange(extent.tree.parent, nullptr)) {
    observer_.on_links_changed(*parent);
  } else {
    orphans_.erase({extent.tree.parent_key, &extent});
  }
}

void ExtentTree::adopt_orphans(Extent& extent) {
  for (size_t node = 0; node < extent.nodes.size() && !orphans_.empty(); ++node) {
    for (const ExtentPtr& orphan : orphans_of(extent.nodes[node].key)) {
      if (orphan->model != extent.model) {
        continue;
      }
      unlink(*orphan);
      extent.model->cursor = nullptr;
      // Writers name the parents of keyed blocks, so those could form a ring.
      if (orphan->tokens.begin == 0 && &extent.top() == orphan.get()) {
        orphan->tree.parent_key = {};
        link(*orphan, nullptr);
        save(*orphan);
      } else {
        link(*orphan, &extent);
      }
    }
  }
}

void ExtentTree::show_attachments(Extent& extent) {
  std::vector<ExtentPtr> attachments;
  for (Extent& attachment : extent.tree.attachments) {
    attachments.emplace_back(&attachment);
  }
  map_.set_attachments(extent, std::move(attachments));
}

void ExtentTree::add(const ModelNamespace& scope, const ExtentPtr& extent,
                     std::span<const ExtentPtr> attachments, Origin origin) {
  for (const Node& node : extent->nodes) {
    if (const NodeRef other = map_.find_even_if_detached(node.key)) {
      remove(*other.extent, kLeaveNoTrace);
    }
  }
  const std::shared_ptr<ModelTree>& model = model_of(scope);
  take_in(model, *extent, origin);
  const NodeRef parent = extent->tree.parent_key == Digest{} ? NodeRef() : map_.find(extent->tree.parent_key);
  link(*extent, parent.extent.get());
  if (origin == Origin::New) {
    batch_.add_extent(extent->record());
    for (const Node& node : entry_nodes(*extent)) {
      history_.forget(node.key, ExtentKind::Rows);
    }
    attach(*extent, attachments);
  } else {
    for (const ExtentPtr& attachment : attachments) {
      take_in(model, *attachment, origin);
      link(*attachment, extent.get());
    }
    show_attachments(*extent);
  }
  map_.insert(*extent);
  adopt_orphans(*extent);
}

void ExtentTree::attach(Extent& owner, std::span<const ExtentPtr> attachments) {
  for (const ExtentPtr& attachment : attachments) {
    take_in(owner.model, *attachment, Origin::New);
    link(*attachment, &owner);
    batch_.add_extent(attachment->record());
    history_.forget(node_of_attachment(*attachment), attachment->kind);
  }
  show_attachments(owner);
}

void ExtentTree::relink(const Path& path) {
  for (size_t i = 1; i < path.steps.size(); ++i) {
    const PathStep& above = path.steps[i - 1];
    Extent& extent = *path.steps[i].extent;
    if (path.steps[i].first_node != 0 || extent.tree.parent == above.extent.get() ||
        extent.refs.is_removed() || above.extent->refs.is_removed() || extent.model != above.extent->model ||
        &extent == above.extent.get()) {
      continue;
    }
    changes_.restart(extent.model->scope);
    unlink(extent);
    extent.model->cursor = nullptr;
    extent.tree.parent_key = above.last_node().key();
    link(extent, above.extent.get());
    save(extent);
  }
}

Removed ExtentTree::replace(std::span<const ExtentPtr> originals, const ExtentPtr& copy) {
  const auto is_kept = [&](const Digest& key) {
    return std::ranges::count(copy->nodes, key, &Node::key) > 0;
  };
  const auto is_original = [&](const Extent& extent) {
    return std::ranges::count(originals, &extent, &ExtentPtr::get) > 0;
  };
  Removed removed;
  std::vector<ExtentPtr> moved;
  for (const ExtentPtr& original : originals) {
    std::vector<ExtentPtr> lost;
    for (Extent& branch : original->tree.branches) {
      if (!is_original(branch)) {
        (is_kept(branch.tree.parent_key) ? moved : lost).emplace_back(&branch);
      }
    }
    for (Extent& attachment : original->tree.attachments) {
      (attachment.tokens.end <= copy->tokens.end ? moved : lost).emplace_back(&attachment);
    }
    for (const ExtentPtr& top : lost) {
      removed += remove_subtree(*top, StopReason::Evicted, SIZE_MAX);
    }
    batch_.remove_extent(original->id(), original->nodes);
  }

  const Extent& first = *originals.front();
  // A merge keeps every node, so a feed's readers needn't know of it.
  if (originals.size() == 1) {
    changes_.restart(first.model->scope);
  }
  copy->tree.parent_key = first.tree.parent_key;
  take_in(first.model, *copy, Origin::New);
  link(*copy, first.tree.parent);
  copy->model->cursor = nullptr;
  // Removals come first in the batch, since the copy has some of the same keys.
  for (const ExtentPtr& extent : moved) {
    if (extent->kind != ExtentKind::Rows) {
      batch_.remove_extent(extent->id(), {});
    }
    unlink(*extent);
    link(*extent, copy.get());
  }
  batch_.add_extent(copy->record());
  for (const Extent& attachment : copy->tree.attachments) {
    batch_.add_extent(attachment.record());
  }
  // Readers see the copy before they lose the originals, so no lookup misses.
  show_attachments(*copy);
  map_.insert(*copy);
  for (size_t i = originals.size(); i-- > 0;) {
    Extent& original = *originals[i];
    if (originals.size() > 1) {
      original.refs.mark_merged();
    }
    for (const Node& node : original.nodes) {
      if (originals.size() == 1 && !is_kept(node.key)) {
        history_.add(node.key, ExtentKind::Rows, node.end, StopReason::Evicted);
      }
    }
    removed += take_out(original, kLeaveNoTrace);
  }
  removed.disk_bytes -= std::min(removed.disk_bytes, copy->disk_bytes());
  return removed;
}

Removed ExtentTree::remove(Extent& extent, StopReason reason) {
  Removed removed;
  while (!extent.tree.attachments.empty()) {
    Extent& attachment = extent.tree.attachments.front();
    batch_.remove_extent(attachment.id(), {});
    removed += take_out(attachment, reason);
  }
  if (!extent.tree.branches.empty() && !extent.model->is_detached) {
    changes_.restart(extent.model->scope);
  }
  while (!extent.tree.branches.empty()) {
    Extent& branch = extent.tree.branches.front();
    unlink(branch);
    link(branch, nullptr);
  }
  Extent* owner = extent.kind == ExtentKind::Rows ? nullptr : extent.tree.parent;
  batch_.remove_extent(extent.id(), extent.nodes);
  removed += take_out(extent, reason);
  if (owner != nullptr) {
    show_attachments(*owner);
  }
  return removed;
}

Removed ExtentTree::remove_subtree(Extent& top, StopReason reason, size_t max_nodes) {
  Removed removed;
  size_t nodes = 0;
  for (Extent* from = &top; from != nullptr && nodes < max_nodes;) {
    // An extent's attachments go with it.
    while (!from->tree.branches.empty()) {
      from = &from->tree.branches.front();
    }
    Extent& last = *from;
    from = &last == &top ? nullptr : last.tree.parent;
    nodes += last.nodes.size();
    removed += remove(last, reason);
  }
  return removed;
}

Removed ExtentTree::detach(const ModelNamespace& scope) {
  const std::shared_ptr<ModelTree> model = models_.at(scope);
  const Totals totals = totals_of(*model);
  model->is_detached = true;
  changes_.restart(scope);
  model->unreachable.splice(model->unreachable.end(), model->roots);
  totals_ -= totals;
  observer_.on_unloaded_bytes(model->scope, -static_cast<int64_t>(model->unloaded.disk_bytes));
  detached_.push_back(model);
  models_with_orphans_.insert(model);
  forget_model(model->scope);
  return {totals.files(), totals.disk_bytes};
}

// The search goes on from where the last one ended, so emptying a chain takes linear time.
Extent& ExtentTree::next_unreachable_leaf(ModelTree& model) {
  model.cursor = &first_leaf(model.cursor != nullptr ? *model.cursor : model.unreachable.front());
  return *model.cursor;
}

bool ExtentTree::remove_detached() {
  for (size_t nodes = 0; nodes < kNodesPerStep && !detached_.empty();) {
    ModelTree& model = *detached_.front();
    if (model.unreachable.empty()) {
      detached_.erase(detached_.begin());
      continue;
    }
    Extent& leaf = next_unreachable_leaf(model);
    nodes += std::max<size_t>(leaf.nodes.size(), 1);
    remove(leaf, kLeaveNoTrace);
  }
  return !detached_.empty();
}

Extent* ExtentTree::unreachable_leaf(const Filter& may_go) {
  for (auto model = models_with_orphans_.begin(); model != models_with_orphans_.end();) {
    if ((*model)->unreachable.empty()) {
      model = models_with_orphans_.erase(model);
    } else if (Extent& leaf = next_unreachable_leaf(**model++); !leaf.refs.is_used() && may_go(leaf)) {
      return &leaf;
    }
  }
  return nullptr;
}

void ExtentTree::expect(const ModelRecord& record) {
  ModelTree& model = *model_of(record.scope);
  model.unloaded = record.totals;
  model.last_used_us = record.last_used_us;
  totals_ += record.totals;
  map_.set_totals(record.scope, record.totals);
  observer_.on_unloaded_bytes(record.scope, static_cast<int64_t>(record.totals.disk_bytes));
}

void ExtentTree::finish_loading() {
  for (const auto& [scope, model] : models_) {
    observer_.on_unloaded_bytes(scope, -static_cast<int64_t>(model->unloaded.disk_bytes));
    totals_ -= std::exchange(model->unloaded, {});
    changed_models_.insert(scope);
  }
  // A kill loses the history, but a parent that is still missing can only have been damaged.
  for (const auto& [parent_key, orphan] : orphans_) {
    history_.add(parent_key, ExtentKind::Rows, orphan->tokens.begin, StopReason::Damaged);
  }
}

void ExtentTree::save(const Extent& extent) {
  batch_.update_extent(extent.record());
  changed_models_.insert(extent.model->scope);
}

void ExtentTree::save_shard(size_t shard) {
  for (const ExtentPtr& extent : map_.extents_in(shard)) {
    batch_.add_extent(extent->record());
    changed_models_.insert(extent->model->scope);
  }
}

void ExtentTree::save_totals(uint64_t generation) {
  for (const ModelNamespace& scope : std::exchange(changed_models_, {})) {
    const auto model = models_.find(scope);
    if (model == models_.end()) {
      continue;
    }
    if (const Totals totals = totals_of(*model->second); totals.files() == 0) {
      forget_model(scope);
    } else {
      batch_.set_model({scope, totals, generation, model->second->last_used_us});
      map_.set_totals(scope, totals);
    }
  }
}

}  // namespace statecache::store
