// The prefix tree's parts in memory. The tree owns them, and its lock guards them; only the fields marked
// constant may be read without it, by whoever has a hold on the entry.
#pragma once

#include <boost/intrusive/list.hpp>
#include <cstdint>
#include <string>
#include <vector>

#include "store/records.h"
#include "store/stats.h"

namespace statecache::store {

struct Account;
struct Entry;
struct Scope;

using SiblingHook =
    boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;
using EntryList = boost::intrusive::list<Entry, boost::intrusive::base_hook<SiblingHook>,
                                         boost::intrusive::constant_time_size<false>>;

enum class EntryState : uint8_t {
  Live,
  Hole,     // stands for a node that is lost or not loaded yet, so that its descendants have a parent
  Retired,  // out of the tree, and kept only for those who hold it
};

// One block file. A node has branches, the nodes that go on from one of its tokens, and attachments, the
// windows and checkpoints of its tokens. So each position of a stored prompt belongs to exactly one node.
struct Entry : SiblingHook {
  // Constant.
  Digest node{};  // the key of the prefix that ends with the node's first token
  Digest end_key{};
  Scope* scope = nullptr;
  const std::string* writer = nullptr;
  FileInfo file;
  Range tokens;
  uint64_t generation = 0;
  std::vector<uint32_t> omitted;
  uint32_t window = 0;
  EntryKind kind = EntryKind::Rows;

  EntryState state = EntryState::Live;
  bool queued = false;  // for eviction
  bool usage_unsaved = false;
  uint32_t holds = 0;  // by leases, pins and puts
  uint32_t pins = 0;
  Usage usage;
  Entry* parent = nullptr;
  EntryList branches;
  EntryList attachments;

  bool is_leaf() const { return branches.empty() && attachments.empty(); }
  EntryRef ref() const { return {node, kind, file.id}; }
};

struct Scope {
  ModelNamespace key;  // constant
  Account* account = nullptr;
  EntryList roots;  // the nodes without a parent
  EntryList holes;
  Totals totals;         // of live entries
  uint64_t entries = 0;  // in any state
};

// The nodes that a prompt follows, each with the prefix length up to which it does.
struct PathStep {
  Entry* node = nullptr;
  uint64_t reach = 0;
};

struct Path {
  std::vector<PathStep> steps;

  uint64_t reach() const { return steps.empty() ? 0 : steps.back().reach; }
  Entry* tail() const { return steps.empty() ? nullptr : steps.back().node; }
  // The step that holds the token at that position, which is below reach().
  const PathStep& step_of(uint64_t position) const {
    return *std::ranges::upper_bound(steps, position, {}, &PathStep::reach);
  }
};

}  // namespace statecache::store
