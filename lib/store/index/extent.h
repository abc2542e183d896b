// An extent: one block file, as the store knows it in memory.
//
// An extent of rows holds consecutive nodes of the prefix tree. Its branches are the extents that go on from
// one of its tokens, and its attachments are the extents with the window rows and checkpoints of its tokens.
// Any thread may read its constant fields and use `refs`. `tree` is for the committer's thread alone.
#pragma once

#include <atomic>
#include <boost/intrusive/list.hpp>
#include <boost/smart_ptr/intrusive_ptr.hpp>
#include <boost/smart_ptr/intrusive_ref_counter.hpp>
#include <memory>

#include "store/index/records.h"

namespace statecache::store {

struct Extent;
using ExtentPtr = boost::intrusive_ptr<Extent>;
using Attachments = std::shared_ptr<const std::vector<ExtentPtr>>;  // null for none

using SiblingHook =
    boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;
using ExtentList = boost::intrusive::list<Extent, boost::intrusive::base_hook<SiblingHook>,
                                          boost::intrusive::constant_time_size<false>>;

// One model's extents in one namespace. A clear detaches it, and later puts start a new one.
struct ModelTree {
  explicit ModelTree(ModelNamespace name) : scope(std::move(name)) {}

  const ModelNamespace scope;
  std::atomic<bool> is_detached = false;  // lookups pass over its extents

  // For the committer's thread.
  ExtentList roots;
  ExtentList unreachable;    // extents whose parent is lost or not loaded yet; once detached, the roots too
  Extent* cursor = nullptr;  // where the last search for an unreachable leaf ended
  Totals loaded;
  Totals unloaded;  // what the index has beyond that
  int64_t last_used_us = 0;
  uint64_t pinned_extents = 0;
};

// Counts the leases, pins and puts that keep an extent's file on the disk. An ExtentPtr keeps only its
// memory. The count and the removal share one word, so that an eviction and a lookup can't both win.
class RefState {
 public:
  enum class Taken : uint8_t { Refused, First, Further };
  enum class Released : uint8_t { Others, Last, LastAndAwaited };

  // Refused once the extent is removed.
  Taken take() {
    uint32_t word = word_;
    while ((word & kRemoved) == 0 && !word_.compare_exchange_weak(word, word + 1)) {
    }
    return (word & kRemoved) != 0 ? Taken::Refused : (word & kCount) == 0 ? Taken::First : Taken::Further;
  }
  Released release() {
    const uint32_t word = word_.fetch_sub(1);
    if ((word & kCount) > 1) {
      return Released::Others;
    }
    return (word & (kRemoved | kAwaited)) != 0 ? Released::LastAndAwaited : Released::Last;
  }

  bool is_used() const { return (word_ & kCount) != 0; }
  bool is_removed() const { return (word_ & kRemoved) != 0; }
  // It was removed in favour of a copy with all of its rows.
  bool is_merged() const { return (word_ & kMerged) != 0; }

  // The rest is for the committer's thread.
  // Marks it as removed unless it is used. If it is, the last release will say LastAndAwaited.
  bool remove_if_unused() {
    uint32_t word = word_;
    while (!word_.compare_exchange_weak(word, word | ((word & kCount) == 0 ? kRemoved : kAwaited))) {
    }
    return (word & kCount) == 0;
  }
  void stop_awaiting() { word_ &= ~kAwaited; }
  void mark_removed() { word_ |= kRemoved; }
  void mark_merged() { word_ |= kRemoved | kMerged; }

 private:
  static constexpr uint32_t kRemoved = 1U << 31;
  static constexpr uint32_t kAwaited = 1U << 30;
  static constexpr uint32_t kMerged = 1U << 29;
  static constexpr uint32_t kCount = kMerged - 1;

  std::atomic<uint32_t> word_ = 0;
};

struct Extent : SiblingHook, boost::intrusive_ref_counter<Extent> {
  explicit Extent(ExtentRecord record);

  RefState refs;
  const ExtentKind kind;
  const Chaining chaining;
  std::atomic<bool> has_attachments = false;  // or once had; ExtentMap has the list
  const uint32_t window;
  std::atomic<VolumeId> volume;  // a file keeps its id and its bytes when it moves
  const Range tokens;
  const Digest end_key;
  const FileInfo file;
  const uint64_t generation;
  const int64_t stored_us;
  const std::string writer;
  const Terms terms;
  const std::vector<uint32_t> omitted;
  const std::vector<Node> nodes;
  std::shared_ptr<ModelTree> model;  // constant once the extent is in the tree

  struct {
    Digest parent_key{};       // the node that its first one goes on from; zeros for none
    Extent* parent = nullptr;  // the extent with that node, or the one that it is attached to
    ExtentList branches;
    ExtentList attachments;
    Usage usage;
    uint32_t pins = 0;
    uint32_t retentions = 0;
    bool is_queued = false;  // for eviction
    bool is_moving = false;  // to a disk, or to another
    bool has_unsaved_usage = false;
    bool is_freed = false;  // its file has gone to the deleter
  } tree;

  // Several keyed blocks, each of whose tokens count from 0.
  bool is_batch() const { return chaining != Chaining::Prefix; }
  Range tokens_of(uint32_t index) const {
    return {is_batch() || index == 0 ? tokens.begin : nodes[index - 1].end, nodes[index].end};
  }
  // The node with the token at that position. Not for a batch.
  uint32_t node_at(uint64_t position) const;
  // It was removed, or a clear has hidden it. Not for one that is yet to enter the tree.
  bool is_gone() const { return refs.is_removed() || model->is_detached; }
  bool is_in_memory() const { return is_memory(volume); }
  uint64_t disk_bytes() const;
  Totals totals() const;

  // For the committer's thread, while it is in the tree.
  bool is_leaf() const { return tree.branches.empty() && tree.attachments.empty(); }
  // The first extent of its prompt, as far as the links go.
  const Extent& top() const;
  ExtentId id() const {
    return {(kind == ExtentKind::Rows ? this : tree.parent)->nodes[0].key, kind, file.id};
  }
  ExtentRecord record() const;
};

// The record of a new file, still without its nodes and its parent.
ExtentRecord record_of_file(const Footer& footer, const FileInfo& file, VolumeId volume);

// One node of an extent.
struct NodeRef {
  ExtentPtr extent;  // null for none
  uint32_t index = 0;

  explicit operator bool() const { return extent != nullptr; }
  const Digest& key() const { return extent->nodes[index].key; }
  Range tokens() const { return extent->tokens_of(index); }
};

}  // namespace statecache::store
