#include "store/admin/remover.h"

#include "store/disk/state_file.h"

namespace statecache::store {
namespace {

// A merge may move the nodes between a search and their removal. The search is then made again.
constexpr int kMaxAttempts = 8;

bool has_checkpoint(const NodeRef& node) {
  return std::ranges::any_of(node.extent->tree.attachments, [&](const Extent& attachment) {
    return attachment.kind == ExtentKind::Checkpoint && node.tokens().contains(attachment.tokens);
  });
}

// A node that may hold a cut's token, or goes on from it.
struct Suspect {
  NodeRef node;
  bool is_certain = false;  // otherwise only its tokens tell
};

std::vector<Suspect> suspects_of(const ExtentTree& tree, const Cut& cut) {
  std::vector<Suspect> suspects;
  std::vector<NodeRef> open;
  if (NodeRef node = tree.map().find(cut.key)) {
    suspects.push_back({std::move(node), true});
  } else if (NodeRef first = tree.map().find(cut.block_node)) {
    open.push_back(std::move(first));
  }
  while (!open.empty()) {
    const NodeRef node = std::move(open.back());
    open.pop_back();
    if (node.tokens().end >= cut.tokens) {
      suspects.push_back({node});
    }
    for (NodeRef& child : tree.children_of(node)) {
      if (child.tokens().begin > 0 && child.tokens().begin + 1 < cut.tokens) {
        open.push_back(std::move(child));
      }
    }
  }
  // A keyed block, which begins at 0, may be stored without its parent. So may rows after damage.
  for (const Digest& parent : std::set{cut.key, cut.block_node}) {
    for (const ExtentPtr& orphan : tree.orphans_of(parent)) {
      if (orphan->tokens.begin == 0 || orphan->tokens.begin >= cut.tokens) {
        suspects.push_back({{orphan}, true});
      }
    }
  }
  return suspects;
}

bool ends_unforked_within(const ExtentTree& tree, NodeRef node, uint64_t tokens) {
  while (node.tokens().end <= tokens) {
    std::vector<NodeRef> children = tree.children_of(node);
    if (children.size() != 1 || children.front().tokens().begin != node.tokens().end) {
      return children.empty();
    }
    node = std::move(children.front());
  }
  return false;
}

// The nodes of its extent that stay when that one goes.
std::vector<NodeRef> nodes_beside(const NodeRef& node) {
  std::vector<NodeRef> others;
  const size_t end = node.extent->chaining == Chaining::LooseBlocks ? node.extent->nodes.size() : node.index;
  for (uint32_t other = 0; other < end; ++other) {
    if (other != node.index) {
      others.push_back({node.extent, other});
    }
  }
  return others;
}

Error kept_moving() {
  return util::fail(ErrorCode::Busy, "the state was rewritten {} times while it was being removed",
                    kMaxAttempts);
}

}  // namespace

std::array<uint64_t, 3> salt_marks_of(const BlockFooter& block) {
  const uint64_t tag = block.metadata.terms.salt_tag;
  return {tag, tag == 0 ? 0 : salt_tag_in(block.metadata.scope.namespace_name, tag),
          block.block_begin == 0 ? short_key(block.parent_key) : 0};
}

void remove_unused_manifests(ManifestRegistry& manifests, const ExtentMap& map) {
  manifests.remove_unused([&] {
    std::set<Digest> used;
    for (const auto& [scope, totals] : map.models()) {
      used.insert(scope.manifest);
    }
    return used;
  });
}

Removed Remover::remove_subtrees(std::span<const ExtentPtr> tops, StopReason reason) {
  Removed removed;
  while (!tops.empty()) {
    committer_.call([&](Catalog& catalog) {
      for (size_t nodes = 0; nodes < kNodesPerStep && !tops.empty();) {
        Extent& top = *tops.front();
        if (top.is_gone()) {
          tops = tops.subspan(1);
          continue;
        }
        const uint64_t before = catalog.tree().totals().blocks;
        removed += catalog.tree().remove_subtree(top, reason, kNodesPerStep);
        nodes += 1 + before - catalog.tree().totals().blocks;
      }
    });
  }
  return removed;
}

// Where the node shares its file with others that stay, those are copied to a new one.
Result<Removed> Remover::remove_from(const Digest& key, Pinned pinned) {
  Removed removed;
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    const NodeRef node = map_.find(key);
    if (!node) {
      return removed;
    }
    if (const std::vector<NodeRef> kept = nodes_beside(node); !kept.empty()) {
      std::vector<ExtentPtr> branches;
      const bool has_pins = committer_.call([&](Catalog&) {
        for (Extent& branch : node.extent->tree.branches) {
          if (std::ranges::count(kept, branch.tree.parent_key, &NodeRef::key) == 0) {
            branches.emplace_back(&branch);
          }
        }
        return node.extent->tree.pins > 0;
      });
      removed += remove_subtrees(branches);
      const auto copied = copier_.replace_with_copy(kept);
      if (copied) {
        return removed += *copied;
      }
      if (has_pins && pinned == Pinned::Stays && !node.extent->refs.is_removed()) {
        return util::fail(copied.error().code, "can't copy the pinned blocks that share its file: {}",
                          copied.error().message);
      }
      // Without the room or the disk for a copy, they go too.
    }
    removed += remove_subtrees({&node.extent, 1});
    if (const NodeRef again = map_.find(key); !again || again.extent->stored_us > node.extent->stored_us) {
      return removed;
    }
  }
  return kept_moving();
}

// Otherwise power loss could bring back the records, or the files for a rebuild to find.
Status Remover::make_durable() {
  SC_TRY(dir_.home().create_layout());
  SC_TRY(pins_.sweep());
  SC_TRY(committer_.open_index());
  SC_TRY(committer_.sync_index());
  committer_.call([](Catalog&) {});  // frees the files that the sync, or the end of a pin, has released
  deleter_.wait_for_all();
  for (const std::unique_ptr<Volume>& volume : dir_.volumes()) {
    std::future<Status> job = volume->start([&disk = *volume]() -> Status {
      for (uint32_t shard = 0; shard < Volume::kShards; ++shard) {
        SC_TRY(disk.sync_shard(shard));
      }
      return {};
    });
    // One that has failed can't bring the records back, and the index is synced without them.
    if (const Status synced = volume->await(job); !synced && volume.get() == &dir_.home()) {
      return synced;
    }
  }
  return {};
}

// The node, and those above it that serve nothing else. Empty if it is gone.
Result<std::vector<NodeRef>> Remover::nodes_to_evict(const Digest& prefix) {
  SC_TRY(loader_.wait_until_loaded());
  return committer_.call([&](Catalog& catalog) -> Result<std::vector<NodeRef>> {
    const ExtentTree& tree = catalog.tree();
    std::vector<NodeRef> nodes;
    NodeRef node = map_.find(prefix);
    if (node && catalog.pins().covers(node)) {
      return util::fail(ErrorCode::Refused,
                        "that prefix is pinned, or a part of a pinned one; unpin it first");
    }
    // A parent with a checkpoint, or whose tokens go on past this branch, ends a prompt of its own.
    const auto serves_only = [&](const NodeRef& parent, const NodeRef& child) {
      return parent && parent.tokens().end == child.tokens().begin && !has_checkpoint(parent) &&
             tree.children_of(parent).size() == 1 && !catalog.pins().covers(parent);
    };
    while (node) {
      nodes.push_back(node);
      const NodeRef parent = tree.parent_of(node);
      node = serves_only(parent, node) ? parent : NodeRef();
    }
    return nodes;
  });
}

Result<Removed> Remover::evict(const Digest& prefix) {
  SC_ASSIGN(const std::vector<NodeRef> nodes, nodes_to_evict(prefix));
  if (nodes.empty()) {
    return Removed();
  }
  SC_ASSIGN(const Removed removed, remove_from(nodes.back().key(), Pinned::Stays));
  SC_TRY(make_durable());
  return removed;
}

Result<std::vector<NodeSpan>> Remover::eviction_path(const Digest& prefix) {
  SC_ASSIGN(const std::vector<NodeRef> nodes, nodes_to_evict(prefix));
  std::vector<NodeSpan> path;
  for (const NodeRef& node : nodes) {
    SC_ASSIGN(const auto stored, extents_.stored_block(node));
    const Block block = stored->block();
    const ModelNamespace& scope = node.extent->model->scope;
    const Digest block_node = block.key_at(block.range().begin + 1);
    const Range tokens = node.tokens();
    path.push_back({{scope, tokens.begin + 1, node.key(), block_node},
                    {scope, tokens.end, block.key_at(tokens.end), block_node}});
  }
  return path;
}

// It may be another prompt after all, so a pin keeps it.
Result<Removed> Remover::evict_tail(const Cut& tail, int64_t stored_before_us) {
  const bool is_named = committer_.call([&](Catalog& catalog) {
    const NodeRef node = map_.find(tail.block_node);
    return node && node.extent->stored_us < stored_before_us &&
           ends_unforked_within(catalog.tree(), node, tail.tokens);
  });
  auto removed = is_named ? evict(tail.block_node) : Removed();
  return !removed && removed.error().code == ErrorCode::Refused ? Removed() : removed;
}

Result<Removed> Remover::evict_from(const Cut& cut, int64_t stored_before_us, NodesAbove above) {
  SC_TRY(loader_.wait_until_loaded());
  if (cut.is_tail()) {
    return evict_tail(cut, stored_before_us);
  }
  // Tokens that can't be read count as the cut's.
  const auto holds_token = [&](const NodeRef& node) {
    const auto stored = extents_.stored_block(node);
    return !stored || cut.lies_in((*stored)->block());
  };
  Removed removed;
  for (const Suspect& suspect :
       committer_.call([&](Catalog& catalog) { return suspects_of(catalog.tree(), cut); })) {
    if (suspect.node.extent->stored_us < stored_before_us &&
        (suspect.is_certain || holds_token(suspect.node))) {
      const auto path = above == NodesAbove::Go ? nodes_to_evict(suspect.node.key()) : std::vector<NodeRef>();
      const NodeRef& top = path && !path->empty() ? path->back() : suspect.node;
      SC_ASSIGN(const Removed more, remove_from(top.key(), Pinned::Goes));
      removed += more;
    }
  }
  if (removed.files > 0) {
    SC_TRY(make_durable());
  }
  return removed;
}

Result<Removed> Remover::evict_writer(const std::string& writer) {
  return evict_matching([&](const ExtentPtr& extent) { return extent->writer == writer; });
}

Result<std::vector<uint64_t>> Remover::marks_of_salt(std::string_view salt,
                                                     const std::optional<std::string>& namespace_name) {
  SC_TRY(loader_.wait_until_loaded());
  const uint64_t tag = salt_tag_of(salt);
  std::vector<uint64_t> marks = {namespace_name ? salt_tag_in(*namespace_name, tag) : tag};
  for (const auto& [scope, totals] : map_.models()) {
    if (ModelFilter{namespace_name}.matches(scope)) {
      marks.push_back(short_key(root_key(KeyKind::Prefix, scope, salt)));
    }
  }
  return marks;
}

Result<Removed> Remover::evict_salts(const SaltMarks& marks) {
  SC_TRY(loader_.wait_until_loaded());
  committer_.call([&](Catalog& catalog) {
    for (const auto& [mark, stored_before_us] : marks) {
      if (stored_before_us == INT64_MAX) {
        catalog.clear_salt(mark);
      }
    }
  });
  Status has_read_all;
  const auto is_cleared = [&](const ExtentPtr& extent) {
    const auto is_marked = [&](uint64_t mark) {
      const auto found = marks.find(mark);
      return found != marks.end() && extent->stored_us < found->second;
    };
    if (const uint64_t tag = extent->terms.salt_tag; tag != 0) {
      return is_marked(tag) || is_marked(salt_tag_in(extent->model->scope.namespace_name, tag));
    }
    if (extent->kind != ExtentKind::Rows || extent->is_batch() || extent->tokens.begin > 0) {
      return false;
    }
    const auto footer = extents_.footer_of(extent);
    if (!footer && !is_damage(footer.error()) && !extent->refs.is_removed()) {
      has_read_all = footer.error();
    }
    return footer && is_marked(short_key((*footer)->blocks.front().parent_key));
  };
  SC_ASSIGN(const Removed removed, evict_matching(is_cleared, kLeaveNoTrace));
  // A lease keeps its files, which a rebuild of the index would find. On a full disk there is room only now.
  SC_TRY(save_clears());
  SC_TRY(make_durable());
  if (!has_read_all) {
    return util::fail(has_read_all.error().code,
                      "a file that may hold that salt's state can't be read, so try again: {}",
                      has_read_all.error().message);
  }
  return removed;
}

Result<Removed> Remover::evict_matching(const FileFilter& filter, StopReason reason) {
  SC_TRY(loader_.wait_until_loaded());
  Removed removed;
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    const uint64_t copies_before = committer_.summary().copies;
    std::vector<ExtentPtr> tops;
    for (size_t shard = 0; shard < ExtentMap::kShards; ++shard) {
      std::ranges::copy_if(map_.extents_in(shard), std::back_inserter(tops), std::cref(filter));
    }
    removed += remove_subtrees(tops, reason);
    const uint64_t copies_after = committer_.call([](Catalog& catalog) { return catalog.copies(); });
    if (copies_after == copies_before || (attempt > 0 && tops.empty())) {
      if (removed.files > 0) {
        SC_TRY(make_durable());
      }
      return removed;
    }
  }
  return kept_moving();
}

Status Remover::save_clears() {
  return clears_writer_.call([&] {
    return save_state(dir_.path_of(kClearsFile),
                      committer_.call([](Catalog& catalog) { return catalog.clears(); }));
  });
}

Result<Removed> Remover::clear(const ModelFilter& filter) {
  SC_TRY(loader_.wait_until_loaded());
  const Removed removed = committer_.call([&](Catalog& catalog) { return catalog.clear(filter); });
  if (filter.includes({})) {
    history_.clear();
  }
  const Status saved = save_clears();
  // Each round of the committer removes some.
  while (committer_.call([](Catalog& catalog) { return catalog.tree().has_detached(); })) {
  }
  // On a full disk there is room only once the files are gone.
  if (!saved) {
    deleter_.wait_for_all();
    SC_TRY(save_clears());
  }
  SC_TRY(make_durable());
  remove_unused_manifests(manifests_, map_);
  return removed;
}

}  // namespace statecache::store
