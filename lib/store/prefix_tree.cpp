#include "store/prefix_tree.h"

#include "store/files.h"

namespace statecache::store {
namespace {

EntryRecord record_of(const Entry& entry) {
  const bool is_node = entry.kind == EntryKind::Rows;
  return {.contents = {entry.kind, entry.scope->key, entry.tokens, entry.end_key, entry.window, entry.omitted,
                       *entry.writer, entry.generation},
          .node = entry.node,
          .parent = is_node && entry.parent != nullptr ? entry.parent->node : Digest{},
          .owner_file_id = is_node ? 0 : entry.parent->file.id,
          .file = entry.file,
          .usage = entry.usage};
}

Entry& first_leaf(Entry& top) {
  Entry* entry = &top;
  while (!entry->is_leaf()) {
    entry = entry->branches.empty() ? &entry->attachments.front() : &entry->branches.front();
  }
  return *entry;
}

}  // namespace

void add_to(Totals& totals, const Entry& entry, int64_t sign) {
  (entry.kind == EntryKind::Rows     ? totals.blocks
   : entry.kind == EntryKind::Window ? totals.windows
                                     : totals.checkpoints) += sign;
  totals.tokens += entry.kind == EntryKind::Rows ? sign * entry.tokens.size() : 0;
  totals.stored_bytes += sign * entry.file.stored_bytes;
  totals.raw_bytes += sign * entry.file.raw_bytes;
  totals.disk_bytes += sign * disk_bytes_of(entry.file.bytes);
}

std::optional<Path> path_to(Entry* node, uint64_t tokens) {
  Path path;
  for (uint64_t reach = tokens; reach > 0; reach = node->tokens.begin, node = node->parent) {
    if (node == nullptr || node->state != EntryState::Live || reach <= node->tokens.begin ||
        reach > node->tokens.end) {
      return std::nullopt;
    }
    path.steps.push_back({node, reach});
  }
  std::ranges::reverse(path.steps);
  return path;
}

PrefixTree::PrefixTree(Index& index, size_t max_history) : index_(index), history_(max_history) {}

PrefixTree::~PrefixTree() {
  for (Entry* node : nodes_) {
    node->attachments.clear_and_dispose(std::default_delete<Entry>());
    delete node;
  }
}

Entry* PrefixTree::find_loaded(const Digest& node) const {
  const auto found = nodes_.find(node);
  return found != nodes_.end() && (*found)->state == EntryState::Live ? *found : nullptr;
}

bool PrefixTree::has_hole(const Digest& node) const {
  return nodes_.contains(node) && find_loaded(node) == nullptr;
}

Digest PrefixTree::keyed_parent(const Digest& node, const Digest& wanted) {
  const Entry* parent = wanted == Digest{} ? nullptr : find(wanted);
  // Only a node that left a hole can have descendants already.
  for (const Entry* above = has_hole(node) ? parent : nullptr; above != nullptr; above = above->parent) {
    if (above->node == node) {
      return {};
    }
  }
  return parent == nullptr ? Digest{} : wanted;
}

Entry* PrefixTree::find(const Digest& node) {
  Entry* entry = find_loaded(node);
  if (entry == nullptr && loader_) {
    loader_(node);
    entry = find_loaded(node);
  }
  return entry;
}

Entry* PrefixTree::find(const EntryRef& ref) {
  Entry* node = find(ref.node);
  if (node == nullptr || node->file.id == ref.file_id) {
    return node;
  }
  const auto found =
      std::ranges::find(node->attachments, ref.file_id, [](const Entry& entry) { return entry.file.id; });
  return found == node->attachments.end() ? nullptr : &*found;
}

Path PrefixTree::walk(const KeyedPrompt& prompt) {
  Path path;
  walk_on(path, prompt);
  return path;
}

void PrefixTree::walk_on(Path& path, const KeyedPrompt& prompt) {
  while (path.reach() < prompt.length() && extend(path, prompt.block_of(path.reach()))) {
  }
}

bool PrefixTree::extend(Path& path, const Block& block) {
  const uint64_t end = block.range().end;
  for (uint64_t position = std::max(path.reach(), block.range().begin); position < end;
       position = path.reach()) {
    // Most nodes have one branch, of a whole block, whose key is at hand. That saves a hash.
    Entry* node =
        path.tail() == nullptr || path.tail()->branches.empty() ? nullptr : &path.tail()->branches.back();
    if (node == nullptr || node->state != EntryState::Live || node->tokens.begin != position ||
        node->end_key != block.key_at(end)) {
      node = find(block.key_at(position + 1));
    }
    if (node == nullptr) {
      return false;
    }
    uint64_t reach = node->tokens.end;
    if (reach > end || block.key_at(reach) != node->end_key) {
      auto run = index_.run(node->node);
      if (!run && run_source_) {
        run = run_source_(*node);
      }
      // The node's key vouches for its first token, even if nothing can be read.
      reach = std::clamp(run ? block.follow(*run, position) : 0, position + 1, reach);
    }
    if (Entry* parent = path.tail(); parent != nullptr && node->parent != parent) {
      // A put has filled the gap above it with nodes that are cut differently.
      unlink(*node);
      link(*node, parent);
      index_.stage_entry(record_of(*node));
    }
    path.steps.push_back({node, reach});
  }
  return true;
}

Entry& PrefixTree::create(const ModelNamespace& scope, const Digest& node) {
  auto* entry = new Entry;
  entry->node = node;
  entry->scope = &scopes_[scope];
  if (entry->scope->entries++ == 0) {
    entry->scope->key = scope;
    entry->scope->account = &accounts_.add(scope.namespace_name, &Account::scopes, 1);
  }
  return *entry;
}

void PrefixTree::destroy(Entry& entry) {
  if (entry.state == EntryState::Hole) {
    nodes_.erase(&entry);
    --holes_;
  } else {
    accounts_.subtract(*entry.scope->account, &Account::file_bytes, disk_bytes_of(entry.file.bytes));
    garbage_.push_back(entry.file.id);
    if (const auto writer = writers_.find(*entry.writer); --writer->second == 0) {
      writers_.erase(writer);
    }
  }
  Scope& scope = *entry.scope;
  delete &entry;
  if (--scope.entries == 0) {
    accounts_.subtract(scope.key.namespace_name, &Account::scopes, 1);
    scopes_.erase(scopes_.find(scope.key));
  }
}

Entry& PrefixTree::node_or_hole(const ModelNamespace& scope, const Digest& node) {
  if (const auto found = nodes_.find(node); found != nodes_.end()) {
    return **found;
  }
  Entry& hole = create(scope, node);
  hole.state = EntryState::Hole;
  hole.scope->holes.push_back(hole);
  nodes_.insert(&hole);
  ++holes_;
  return hole;
}

void PrefixTree::link(Entry& entry, Entry* parent) {
  entry.parent = parent;
  if (parent == nullptr) {
    entry.scope->roots.push_back(entry);
    return;
  }
  (entry.kind == EntryKind::Rows ? parent->branches : parent->attachments).push_back(entry);
  queue_.offer(*parent);
}

void PrefixTree::unlink(Entry& entry) {
  entry.unlink();
  Entry* parent = std::exchange(entry.parent, nullptr);
  if (parent == nullptr) {
    return;
  }
  if (parent->state == EntryState::Hole && parent->is_leaf()) {
    destroy(*parent);
  } else {
    queue_.offer(*parent);
  }
}

void PrefixTree::move_branches(Entry& from, Entry& to) {
  for (Entry& branch : from.branches) {
    branch.parent = &to;
  }
  to.branches.splice(to.branches.end(), from.branches);
}

void PrefixTree::count(const Entry& entry, int64_t sign) {
  add_to(totals_, entry, sign);
  add_to(entry.scope->totals, entry, sign);
}

Entry& PrefixTree::load(const EntryRecord& record) {
  const Contents& contents = record.contents;
  Entry& entry = create(contents.scope, record.node);
  auto& [writer, writer_entries] = *writers_.try_emplace(contents.writer).first;
  ++writer_entries;
  entry.end_key = contents.end_key;
  entry.writer = &writer;
  entry.file = record.file;
  entry.tokens = contents.tokens;
  entry.generation = contents.generation;
  entry.omitted = contents.omitted;
  entry.window = contents.window;
  entry.kind = contents.kind;
  entry.usage = record.usage;
  demand().catch_up(record.usage.standing.tick);
  if (entry.kind == EntryKind::Rows) {
    if (const auto hole = nodes_.find(record.node); hole != nodes_.end()) {
      move_branches(**hole, entry);
      destroy(**hole);
    }
    nodes_.insert(&entry);
    link(entry, record.parent == Digest{} ? nullptr : &node_or_hole(contents.scope, record.parent));
  } else {
    link(entry, find_loaded(record.node));
  }
  count(entry, 1);
  accounts_.add_file(*entry.scope->account, disk_bytes_of(entry.file.bytes));
  queue_.offer(entry);
  return entry;
}

Entry& PrefixTree::insert(const EntryRecord& record, const Run& run) {
  Entry& entry = load(record);
  restage(entry, run);
  history_.forget(entry);
  return entry;
}

void PrefixTree::restage(const Entry& entry, const Run& run) {
  index_.stage_entry(record_of(entry));
  if (entry.kind == EntryKind::Rows) {
    index_.stage_run(entry.node, run);
  }
}

void PrefixTree::for_each(const std::function<void(Entry&)>& visit) const {
  for (Entry* node : nodes_) {
    if (node->state == EntryState::Live) {
      visit(*node);
      std::ranges::for_each(node->attachments, std::cref(visit));
    }
  }
}

void PrefixTree::remove(Entry& entry, StopReason reason) {
  while (!entry.attachments.empty()) {
    retire(entry.attachments.front(), reason);
  }
  retire(entry, reason);
}

void PrefixTree::retire(Entry& entry, StopReason reason) {
  entry.state = EntryState::Retired;
  queue_.take_out(entry);
  unlink(entry);
  if (entry.kind == EntryKind::Rows) {
    nodes_.erase(&entry);
    if (!entry.branches.empty()) {
      move_branches(entry, node_or_hole(entry.scope->key, entry.node));
    }
  }
  count(entry, -1);
  index_.stage_removal(entry.ref());
  if (reason != StopReason::Diverged) {
    history_.add(entry, reason);
  }
  if (entry.holds == 0) {
    destroy(entry);
  }
}

uint64_t PrefixTree::remove_subtree(Entry& top, StopReason reason, uint64_t max_count) {
  uint64_t removed = 0;
  for (Entry* from = &top; from != nullptr && removed < max_count; ++removed) {
    Entry& leaf = first_leaf(*from);
    from = &leaf == &top ? nullptr : leaf.parent;
    // A hole goes with its last branch.
    if (from != nullptr && from->state == EntryState::Hole &&
        &from->branches.front() == &from->branches.back()) {
      from = nullptr;
    }
    retire(leaf, reason);
  }
  return removed;
}

void PrefixTree::hold(Entry& entry, bool pin) {
  if (pin && entry.pins++ == 0) {
    pinned_bytes_ += disk_bytes_of(entry.file.bytes);
  }
  if (entry.holds++ == 0) {
    accounts_.add(*entry.scope->account, &Account::held_bytes, disk_bytes_of(entry.file.bytes));
    queue_.take_out(entry);
  }
}

void PrefixTree::release(Entry& entry, bool pin) {
  if (pin && --entry.pins == 0) {
    pinned_bytes_ -= disk_bytes_of(entry.file.bytes);
  }
  if (--entry.holds > 0) {
    return;
  }
  accounts_.subtract(*entry.scope->account, &Account::held_bytes, disk_bytes_of(entry.file.bytes));
  if (entry.state == EntryState::Retired) {
    destroy(entry);
  } else {
    queue_.offer(entry);
  }
}

void PrefixTree::touch(Entry& entry, int64_t now_us) {
  set_usage(entry,
            {now_us, entry.usage.uses + (entry.usage.uses < UINT32_MAX ? 1 : 0), entry.usage.standing});
}

void PrefixTree::rate(Entry& entry, eviction::EvictionRank standing) {
  set_usage(entry, {entry.usage.last_used_us, entry.usage.uses, standing});
}

void PrefixTree::set_usage(Entry& entry, const Usage& usage) {
  queue_.take_out(entry);
  entry.usage = usage;
  queue_.offer(entry);
  if (!std::exchange(entry.usage_unsaved, true)) {
    touched_.push_back(entry.ref());
  }
}

bool PrefixTree::save_usage(size_t max_count) {
  for (; max_count > 0 && !touched_.empty(); --max_count) {
    if (Entry* entry = find(touched_.back())) {
      entry->usage_unsaved = false;
      index_.stage_entry(record_of(*entry));
    }
    touched_.pop_back();
  }
  return !touched_.empty();
}

Entry* PrefixTree::cut_off_leaf(const EvictionQueue::Filter& may_go) {
  for (auto scope = scopes_.begin(); holes_ > 0 && scope != scopes_.end(); ++scope) {
    for (Entry& hole : scope->second.holes) {
      if (Entry& leaf = first_leaf(hole); leaf.holds == 0 && may_go(leaf)) {
        return &leaf;
      }
    }
  }
  return nullptr;
}

Entry* PrefixTree::next_victim(eviction::Policy policy, std::string_view namespace_name) {
  Entry* leaf =
      cut_off_leaf([&](const Entry& entry) { return entry.scope->key.namespace_name == namespace_name; });
  return leaf != nullptr ? leaf : queue_.next(policy, namespace_name);
}

Entry* PrefixTree::next_victim(eviction::Policy policy, const EvictionQueue::Filter& may_go) {
  Entry* leaf = cut_off_leaf(may_go);
  return leaf != nullptr ? leaf : queue_.next(policy, may_go);
}

}  // namespace statecache::store
