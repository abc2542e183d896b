// What readers see of the prefix tree: the extent that holds each node, its attachments, and each model's
// totals. Thread-safe. Only the ExtentTree changes it, and a shard's lock is held for one probe, or to list
// that shard.
#pragma once

#include <boost/unordered/unordered_flat_set.hpp>
#include <map>
#include <unordered_map>

#include "store/index/extent.h"
#include "util/mutex.h"

namespace statecache::store {

class ExtentMap {
 public:
  // A node's shard is its key's first byte, so going through the shards gives the keys in order.
  static constexpr size_t kShards = 256;

  // Nothing if its model is detached.
  NodeRef find(const Digest& key) const;
  NodeRef find_even_if_detached(const Digest& key) const;
  // The copy that the extent was merged into, if that is still there, or else the extent itself.
  ExtentPtr follow_merge(const ExtentPtr& extent) const {
    const NodeRef copy = extent->refs.is_merged() ? find(extent->nodes[0].key) : NodeRef();
    return copy ? copy.extent : extent;
  }
  Attachments attachments_of(const Extent& extent) const;

  // These two leave out what is detached.
  std::vector<Digest> sorted_keys_in(size_t shard) const;
  // The extents whose first node is in the shard, each followed by its attachments.
  std::vector<ExtentPtr> extents_in(size_t shard) const;

  bool has_model(const ModelNamespace& scope) const;
  std::vector<std::pair<ModelNamespace, Totals>> models() const;

  // It borrows the extent until erase(), and takes over any of its nodes that another extent has.
  void insert(Extent& extent);
  void erase(Extent& extent);
  void set_attachments(Extent& extent, std::vector<ExtentPtr> attachments);
  // Totals without a file remove the model.
  void set_totals(const ModelNamespace& scope, const Totals& totals);

 private:
  // There is one for each block in the store, so it borrows its key from the extent.
#pragma pack(push, 2)
  struct Slot {
    Extent* extent;
    uint16_t node;
  };
#pragma pack(pop)
  static_assert(sizeof(Slot) == 10);

  struct ByKey {
    using is_transparent = void;
    static const Digest& key(const Digest& node) { return node; }
    static const Digest& key(const Slot& slot) { return slot.extent->nodes[slot.node].key; }
    size_t operator()(const auto& item) const noexcept { return short_key(key(item)); }
    bool operator()(const auto& a, const auto& b) const noexcept { return key(a) == key(b); }
  };

  struct alignas(64) Shard {
    mutable util::Mutex mutex;
    boost::unordered_flat_set<Slot, ByKey, ByKey> slots SC_GUARDED_BY(mutex);
    std::unordered_map<const Extent*, Attachments> attachments SC_GUARDED_BY(mutex);
  };

  std::array<Shard, kShards> shards_;
  mutable util::Mutex models_mutex_;
  std::map<ModelNamespace, Totals> models_ SC_GUARDED_BY(models_mutex_);
};

}  // namespace statecache::store
