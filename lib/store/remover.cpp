#include "store/remover.h"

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

Result<Removed> Remover::evict(const Digest& prefix) {
  EntryRef top;
  {
    TreeLock lock(core_);
    SC_TRY(lock.wait_until_settled());
    const Entry* node = core_.tree.find(prefix);
    if (node == nullptr) {
      return removed_;
    }
    if (node->pins > 0) {
      return util::fail(ErrorCode::Refused,
                        "that prefix is pinned, or a part of a pinned one; unpin it first");
    }
    // A parent with a checkpoint, or whose tokens go on past this branch, ends a prompt of its own.
    const auto serves_only = [](const Entry& parent, const Entry& child) {
      return parent.state == EntryState::Live && parent.pins == 0 &&
             parent.tokens.end == child.tokens.begin && &parent.branches.front() == &parent.branches.back() &&
             std::ranges::find(parent.attachments, EntryKind::Checkpoint, &Entry::kind) ==
                 parent.attachments.end();
    };
    while (node->parent != nullptr && serves_only(*node->parent, *node)) {
      node = node->parent;
    }
    top = node->ref();
  }
  remove_subtree(top);
  SC_TRY(make_durable());
  return removed_;
}

Result<Removed> Remover::evict_writer(const std::string& writer) {
  std::vector<EntryRef> written;
  {
    TreeLock lock(core_);
    SC_TRY(lock.wait_until_settled());
    core_.tree.for_each([&](const Entry& entry) {
      if (*entry.writer == writer) {
        written.push_back(entry.ref());
      }
    });
  }
  for (const EntryRef& entry : written) {
    remove_subtree(entry);
  }
  SC_TRY(make_durable());
  return removed_;
}

void Remover::empty_scopes(const ScopeFilter& filter) {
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

Result<Removed> Remover::clear(const ScopeFilter& filter) {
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
