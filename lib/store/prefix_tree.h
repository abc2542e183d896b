// Every stored entry, in memory, and what holds it there. Each change is staged in the index too.
// Not thread-safe: see TreeLock.
#pragma once

#include <functional>
#include <map>
#include <unordered_set>

#include "store/accounts.h"
#include "store/entry.h"
#include "store/eviction_queue.h"
#include "store/history.h"
#include "store/index.h"

namespace statecache::store {

// Counts an entry in, or with a sign of -1 out.
void add_to(Totals& totals, const Entry& entry, int64_t sign);

// The nodes from position 0 to that length, which ends in `node`. Nothing if one is missing. It goes by
// parents, which only order eviction: a node that fills a hole inherits its branches, whatever its later
// tokens are. So a hit always comes from walk(), which goes by keys.
std::optional<Path> path_to(Entry* node, uint64_t tokens);

class PrefixTree {
 public:
  PrefixTree(Index& index, size_t max_history);
  PrefixTree(const PrefixTree&) = delete;
  PrefixTree& operator=(const PrefixTree&) = delete;
  ~PrefixTree();

  // While the index is still being loaded, this is asked for each node that isn't in memory.
  void set_loader(std::function<void(const Digest& node)> loader) { loader_ = std::move(loader); }

  // Asked for a node's tokens when the index can't give them.
  void set_run_source(std::function<Result<Run>(const Entry& node)> source) {
    run_source_ = std::move(source);
  }

  // Live entries only.
  Entry* find_loaded(const Digest& node) const;
  Entry* find(const Digest& node);
  Entry* find(const EntryRef& ref);
  bool has_hole(const Digest& node) const;
  // The parent for a new keyed block: the wanted one if it is live and makes no cycle, or else zeros.
  Digest keyed_parent(const Digest& node, const Digest& wanted);

  // Follows the prompt as far as stored nodes do.
  Path walk(const KeyedPrompt& prompt);
  // The same, from where an earlier walk of that prompt ended.
  void walk_on(Path& path, const KeyedPrompt& prompt);
  // Goes on through one block, from its start or from the path's reach within it. Returns whether it got
  // to the block's end.
  bool extend(Path& path, const Block& block);

  // For a record that the index has. No live node has its key; an attachment's node is live.
  Entry& load(const EntryRecord& record);
  // For a new record. A node comes with its tokens.
  Entry& insert(const EntryRecord& record, const Run& run);

  // Stages a live entry again, for an index that lost it.
  void restage(const Entry& entry, const Run& run);
  // Visits every live entry. `visit` adds and removes none.
  void for_each(const std::function<void(Entry&)>& visit) const;

  // Removes an entry and a node's attachments. Its branches stay, under a hole. Files become garbage once
  // nobody holds them. `reason` is what later lookups report; Diverged leaves no trace.
  void remove(Entry& entry, StopReason reason);
  // Removes an entry and all below it, leaves first, but no more than `max_count`. Returns the count.
  uint64_t remove_subtree(Entry& top, StopReason reason, uint64_t max_count);

  void hold(Entry& entry, bool pin);
  void release(Entry& entry, bool pin);
  void touch(Entry& entry, int64_t now_us);
  void rate(Entry& entry, eviction::EvictionRank standing);
  // Stages the usage of up to `max_count` entries that were touched. Returns whether more are left.
  bool save_usage(size_t max_count);

  // As in EvictionQueue, but entries that damage has cut off come first.
  Entry* next_victim(eviction::Policy policy, std::string_view namespace_name);
  Entry* next_victim(eviction::Policy policy, const EvictionQueue::Filter& may_go);
  void separate(const Quotas& namespaces) { queue_.separate(namespaces); }
  Entry* longest_unused() { return queue_.longest_unused(); }

  // The ids of files that nothing refers to any more.
  std::vector<uint64_t> take_garbage() { return std::exchange(garbage_, {}); }

  std::map<ModelNamespace, Scope>& scopes() { return scopes_; }
  eviction::ReuseTracker& demand() { return queue_.demand(); }
  History& history() { return history_; }
  const Totals& totals() const { return totals_; }
  Accounts& accounts() { return accounts_; }
  const Accounts& accounts() const { return accounts_; }
  uint64_t disk_bytes() const { return accounts_.total().file_bytes; }
  uint64_t held_bytes() const { return accounts_.total().held_bytes; }
  uint64_t pinned_bytes() const { return pinned_bytes_; }

 private:
  struct ByKey {
    using is_transparent = void;
    static const Digest& key(const Digest& node) { return node; }
    static const Digest& key(const Entry* entry) { return entry->node; }
    size_t operator()(const auto& item) const noexcept { return short_key(key(item)); }
    bool operator()(const auto& a, const auto& b) const noexcept { return key(a) == key(b); }
  };

  Entry& create(const ModelNamespace& scope, const Digest& node);
  void destroy(Entry& entry);
  Entry& node_or_hole(const ModelNamespace& scope, const Digest& node);
  void link(Entry& entry, Entry* parent);
  void unlink(Entry& entry);
  void move_branches(Entry& from, Entry& to);
  void retire(Entry& entry, StopReason reason);
  void set_usage(Entry& entry, const Usage& usage);
  void count(const Entry& entry, int64_t sign);
  Entry* cut_off_leaf(const EvictionQueue::Filter& may_go);

  Index& index_;
  std::function<void(const Digest&)> loader_;
  std::function<Result<Run>(const Entry&)> run_source_;
  std::unordered_set<Entry*, ByKey, ByKey> nodes_;  // live ones and holes
  std::map<ModelNamespace, Scope> scopes_;
  std::map<std::string, uint64_t> writers_;  // with the number of entries that name each
  EvictionQueue queue_;
  History history_;
  std::vector<EntryRef> touched_;
  std::vector<uint64_t> garbage_;
  Totals totals_;
  Accounts accounts_;
  uint64_t holes_ = 0;
  uint64_t pinned_bytes_ = 0;
};

}  // namespace statecache::store
