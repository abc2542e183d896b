#include "store/write/placement.h"

#include "util/try.h"

namespace statecache::store {

Result<NodeRef> Placement::find(const Digest& key) {
  if (const auto own = new_nodes_.find(key); own != new_nodes_.end()) {
    return own->second;
  }
  SC_ASSIGN(NodeRef node, store_.find(key));
  return node && displaced_.contains(node.extent.get()) ? NodeRef() : node;
}

Attachments Placement::attachments_of(const Extent& extent) {
  Attachments stored = store_.attachments_of(extent);
  const auto place = group_places_.find(&extent);
  if (place == group_places_.end()) {
    return stored;
  }
  std::vector<ExtentPtr> all = groups_[place->second].new_attachments;
  if (stored) {
    all.insert(all.begin(), stored->begin(), stored->end());
  }
  return std::make_shared<const std::vector<ExtentPtr>>(std::move(all));
}

Result<FooterCache::FooterPtr> Placement::footer_of(const ExtentPtr& extent) {
  const auto own = new_footers_.find(extent.get());
  return own != new_footers_.end() ? own->second : store_.footer_of(extent);
}

// An extent with a group's first node is within reach, unless an earlier group has displaced it.
bool Placement::may_displace(const Extent& holder, size_t group, size_t node) const {
  const auto found = displaced_.find(&holder);
  return found != displaced_.end() && (node > 0 || found->second.by_group < group);
}

Status Placement::walk(std::span<const Block> blocks, Path& path) {
  const size_t known_steps = path.steps.size();
  SC_TRY(store::walk(*this, blocks, path));
  for (size_t step = known_steps; step < path.steps.size(); ++step) {
    relied_on_.push_back(path.steps[step].extent);
  }
  return {};
}

Result<Digest> Placement::parent_if_stored(const Digest& node) {
  if (node == Digest{}) {
    return node;
  }
  SC_ASSIGN(const NodeRef parent, find(node));
  return parent ? node : Digest{};
}

Placement::Group& Placement::group_of(const ExtentPtr& rows) {
  const auto [place, is_first] = group_places_.try_emplace(rows.get(), groups_.size());
  if (is_first) {
    groups_.push_back({rows});
  }
  return groups_[place->second];
}

ExtentPtr Placement::add_extent(ExtentRecord record, const FinishedFile& file) {
  record.usage.last_used_us = used_us_;
  const ExtentPtr extent(new Extent(std::move(record)));
  for (uint32_t node = 0; node < extent->nodes.size(); ++node) {
    new_nodes_[extent->nodes[node].key] = {extent, node};
  }
  new_footers_[extent.get()] = file.footer;
  group_of(extent).is_new = true;
  return extent;
}

Status Placement::add_rows(const FinishedFile& file, std::span<const Block> blocks, uint64_t begin,
                           const Digest& parent, Path& path) {
  ExtentRecord record = record_of_file(*file.footer, file.info, file.volume);
  record.metadata.tokens.begin = begin;
  record.parent = parent;
  record.nodes.reserve(file.footer->blocks.size());
  for (uint32_t block = 0; block < file.footer->blocks.size(); ++block) {
    const Range tokens = file.footer->blocks[block].metadata.tokens.clip({begin, UINT64_MAX});
    if (tokens.empty()) {
      continue;
    }
    const Digest key = block_at(blocks, tokens.begin).key_at(tokens.begin + 1);
    SC_ASSIGN(const NodeRef orphan, find(key));
    // Had it the first node, the walk would have entered it, so it came since. The committer will see that.
    if (orphan && !record.nodes.empty()) {
      displaced_[orphan.extent.get()] = {orphan.extent, groups_.size()};
    }
    record.nodes.push_back({key, static_cast<uint32_t>(tokens.end), block});
  }
  const ExtentPtr extent = add_extent(std::move(record), file);
  path.steps.push_back({{extent, extent->tokens}});
  return {};
}

Status Placement::add_keyed_blocks(const FinishedFile& file, std::span<const Digest> nodes) {
  ExtentRecord record = record_of_file(*file.footer, file.info, file.volume);
  record.nodes.reserve(nodes.size());
  for (uint32_t block = 0; block < nodes.size(); ++block) {
    const BlockFooter& footer = file.footer->blocks[block];
    SC_ASSIGN(const NodeRef stored, find(nodes[block]));
    if (stored) {
      relied_on_.push_back(stored.extent);
      continue;
    }
    if (record.nodes.empty()) {
      SC_ASSIGN(record.parent, parent_if_stored(footer.keyed_parent));
    }
    record.nodes.push_back({nodes[block], static_cast<uint32_t>(footer.metadata.tokens.end), block});
  }
  if (!record.nodes.empty()) {
    add_extent(std::move(record), file);
  }
  return {};
}

void Placement::add_attachment(const FinishedFile& file, Path& path) {
  ExtentRecord record = record_of_file(*file.footer, file.info, file.volume);
  const Range tokens = record.metadata.tokens;
  const bool is_stored = record.metadata.kind == ExtentKind::Checkpoint
                             ? checkpoint_at(path, tokens.end) != nullptr
                             : has_window_rows(path, record.metadata.window, tokens);
  if (is_stored) {
    return;
  }
  record.usage.last_used_us = used_us_;
  PathStep& step = path.steps[&path.step_of(tokens.end - 1) - path.steps.data()];
  group_of(step.extent).new_attachments.emplace_back(new Extent(std::move(record)));
  step.snapshot = attachments_of(*step.extent);
}

}  // namespace statecache::store
