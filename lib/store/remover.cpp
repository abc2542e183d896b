#include "store/remover.h"

#include "store/block_file.h"
#include "store/state_file.h"
#include "store/writing.h"
#include "util/fail.h"

namespace statecache::store {
namespace {

// Any entry of the scope that has nothing live above it.
Entry* any_top(Scope& scope) {
  if (!scope.roots.empty()) {
    return &scope.roots.front();
  }
  return scope.holes.empty() ? nullptr : &scope.holes.front().branches.front();
}

// See Core::take_file_ids.
int64_t stored_us(const FileInfo& file) {
  return static_cast<int64_t>(file.id / 1000);
}

// The node, and those above it that serve nothing else. Empty if it is gone.
Result<std::vector<const Entry*>> nodes_to_evict(const Entry* node) {
  if (node == nullptr) {
    return std::vector<const Entry*>();
  }
  if (node->pins > 0) {
    return util::fail(ErrorCode::Refused, "that prefix is pinned, or a part of a pinned one; unpin it first");
  }
  // A parent with a checkpoint, or whose tokens go on past this branch, ends a prompt of its own.
  const auto serves_only = [](const Entry& parent, const Entry& child) {
    return parent.state == EntryState::Live && parent.pins == 0 && parent.tokens.end == child.tokens.begin &&
           &parent.branches.front() == &parent.branches.back() &&
           std::ranges::find(parent.attachments, EntryKind::Checkpoint, &Entry::kind) ==
               parent.attachments.end();
  };
  std::vector<const Entry*> nodes = {node};
  while (node->parent != nullptr && serves_only(*node->parent, *node)) {
    node = nodes.emplace_back(node->parent);
  }
  return nodes;
}

// A file whose node may hold a cut's token, or goes on from it.
struct Suspect {
  EntryRef entry;
  FileInfo file;
  bool is_certain = false;  // otherwise only its tokens tell
};

std::vector<Suspect> suspects_of(PrefixTree& tree, const Cut& cut) {
  std::vector<Suspect> suspects;
  std::vector<const Entry*> open;
  if (const Entry* node = tree.find(cut.key)) {
    suspects.push_back({node->ref(), node->file, true});
  } else if (const Entry* first = tree.find(cut.block_node)) {
    open.push_back(first);
  }
  while (!open.empty()) {
    const Entry& node = *open.back();
    open.pop_back();
    if (node.tokens.end >= cut.tokens) {
      suspects.push_back({node.ref(), node.file});
    }
    for (const Entry& branch : node.branches) {
      if (branch.tokens.begin > 0 && branch.tokens.begin + 1 < cut.tokens) {
        open.push_back(&branch);
      }
    }
  }
  // A keyed block, which begins at 0, may be stored without its parent. So may a node after damage.
  if (const auto scope = tree.scopes().find(cut.scope); scope != tree.scopes().end()) {
    for (const Entry& hole : scope->second.holes) {
      if (hole.node != cut.key && hole.node != cut.block_node) {
        continue;
      }
      for (const Entry& branch : hole.branches) {
        if (branch.tokens.begin == 0 || branch.tokens.begin >= cut.tokens) {
          suspects.push_back({branch.ref(), branch.file, true});
        }
      }
    }
  }
  return suspects;
}

}  // namespace

void Remover::remove_some(Entry& top, StopReason reason) {
  const uint64_t before = core_.tree.totals().disk_bytes;
  removed_.files += core_.tree.remove_subtree(top, reason, kEntriesPerStep);
  removed_.disk_bytes += before - core_.tree.totals().disk_bytes;
}

void Remover::remove_subtree(const EntryRef& top) {
  while (true) {
    const TreeLock lock(core_);
    Entry* entry = core_.tree.find(top);
    if (entry == nullptr) {
      return;
    }
    remove_some(*entry, StopReason::Evicted);
  }
}

// Otherwise power loss could bring back the entries, or the files for a rebuild to find.
Status Remover::make_durable() {
  SC_TRY(core_.dir.create_layout());
  SC_TRY(parts_.pins.sweep());
  if (!core_.index.database().writable()) {
    SC_TRY(core_.index.reopen());
  }
  SC_TRY(core_.index.flush(true));
  for (uint32_t shard = 0; shard < DataDir::kShards; ++shard) {
    SC_TRY(sync_directory(core_.dir.shard_path(shard)));
  }
  return {};
}

Result<Removed> Remover::remove_subtrees(const std::vector<EntryRef>& tops) {
  for (const EntryRef& top : tops) {
    remove_subtree(top);
  }
  if (!tops.empty()) {
    SC_TRY(make_durable());
  }
  return removed_;
}

Result<Removed> Remover::evict(const Digest& prefix) {
  std::vector<EntryRef> tops;
  {
    TreeLock lock(core_);
    SC_TRY(lock.wait_until_settled());
    SC_ASSIGN(const auto nodes, nodes_to_evict(core_.tree.find(prefix)));
    if (!nodes.empty()) {
      tops.push_back(nodes.back()->ref());
    }
  }
  return remove_subtrees(tops);
}

Result<std::vector<NodeSpan>> Remover::eviction_path(const Digest& prefix) {
  TreeLock lock(core_);
  SC_TRY(lock.wait_until_settled());
  SC_ASSIGN(const auto nodes, nodes_to_evict(core_.tree.find(prefix)));
  std::vector<NodeSpan> path;
  for (const Entry* node : nodes) {
    const auto manifest = core_.manifests.find(node->scope->key.manifest);
    const Entry* first = node;
    while (manifest && first->tokens.begin % manifest->block_tokens() != 0 && first->parent != nullptr) {
      first = first->parent;
    }
    path.push_back({{node->scope->key, node->tokens.begin + 1, node->node, first->node},
                    {node->scope->key, node->tokens.end, node->end_key, first->node}});
  }
  return path;
}

Result<Removed> Remover::evict_from(const Cut& cut, int64_t stored_before_us) {
  std::vector<Suspect> suspects;
  {
    TreeLock lock(core_);
    SC_TRY(lock.wait_until_settled());
    suspects = suspects_of(core_.tree, cut);
  }
  const auto holds_token = [&](const FileInfo& info) {
    const auto file = BlockFile::open(core_.dir, info);
    return !file || cut.lies_in(file->footer.block());
  };
  std::vector<EntryRef> tops;
  for (const Suspect& suspect : suspects) {
    if (stored_us(suspect.file) < stored_before_us && (suspect.is_certain || holds_token(suspect.file))) {
      tops.push_back(suspect.entry);
    }
  }
  return remove_subtrees(tops);
}

Result<Removed> Remover::evict_matching(const FileFilter& filter) {
  std::vector<EntryRef> tops;
  {
    TreeLock lock(core_);
    SC_TRY(lock.wait_until_settled());
    core_.tree.for_each([&](const Entry& entry) {
      if (filter(entry.scope->key, *entry.writer, stored_us(entry.file))) {
        tops.push_back(entry.ref());
      }
    });
  }
  return remove_subtrees(tops);
}

void Remover::empty_scopes(const ModelFilter& filter) {
  for (Entry* top = nullptr;; top = nullptr) {
    const TreeLock lock(core_);
    auto& scopes = core_.tree.scopes();
    for (auto scope = scopes.begin(); top == nullptr && scope != scopes.end(); ++scope) {
      top = filter.matches(scope->first) ? any_top(scope->second) : nullptr;
    }
    if (top == nullptr) {
      return;
    }
    remove_some(*top, StopReason::Diverged);
  }
}

Result<Removed> Remover::clear(const ModelFilter& filter) {
  Clears clears;
  {
    TreeLock lock(core_);
    SC_TRY(lock.wait_until_settled());
    core_.clearing = true;
    core_.clears.add(filter);
    clears = core_.clears;
  }
  const std::string path = core_.dir.path_of(kClearsFile);
  Status saved = save_state(path, clears);
  empty_scopes(filter);
  {
    const TreeLock lock(core_);
    core_.clearing = false;
    if (filter.includes({})) {
      core_.tree.history().clear();
    }
  }
  core_.changed.notify_all();
  // On a full disk there is room only now.
  SC_TRY(saved ? saved : save_state(path, clears));
  SC_TRY(make_durable());
  remove_unused_manifests(core_);
  return removed_;
}

}  // namespace statecache::store
