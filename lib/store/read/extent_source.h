// Where a walk along a prompt finds extents and their tokens.
#pragma once

#include "store/disk/footer_cache.h"
#include "store/index/extent_map.h"

namespace statecache::store {

class ExtentSource {
 public:
  virtual ~ExtentSource() = default;

  // The extent with that node, if there is one.
  virtual Result<NodeRef> find(const Digest& key) = 0;
  virtual Attachments attachments_of(const Extent& extent) = 0;
  // An extent whose file turns out to be damaged is removed before this fails.
  virtual Result<FooterCache::FooterPtr> footer_of(const ExtentPtr& extent) = 0;

  // The part of the extent's footer that has that node. It keeps the footer alive.
  Result<std::shared_ptr<const BlockFooter>> stored_block(const NodeRef& node);
};

// Brings extents from the index into the tree, for as long as the tree lacks some. Thread-safe.
class NodeLoader {
 public:
  virtual ~NodeLoader() = default;

  virtual bool is_loading() const = 0;
  // Afterwards the tree has that node, if the index has.
  virtual Status load(const Digest& key) = 0;
};

// Removes an extent whose file failed a check. Gives false if it is gone already.
using DropDamaged = std::function<bool(const ExtentPtr& extent, const Error& cause)>;

// The store's extents. Thread-safe. It may wait for the disk, with no lock held.
class StoredExtents final : public ExtentSource {
 public:
  // What becomes of an extent on a disk that is stalled or gone. A writer drops it, so as to store it again,
  // but fails instead while the disk may return soon.
  enum class Unusable : uint8_t { Hidden, Dropped };

  // It borrows them all. Without a loader it sees only what is in the tree.
  StoredExtents(const DataDir& dir, const ExtentMap& map, FooterCache& footers, NodeLoader* loader,
                DropDamaged drop_damaged, Unusable unusable)
      : dir_(dir),
        map_(map),
        footers_(footers),
        loader_(loader),
        drop_damaged_(std::move(drop_damaged)),
        unusable_(unusable) {}

  Result<NodeRef> find(const Digest& key) override;
  Attachments attachments_of(const Extent& extent) override;
  Result<FooterCache::FooterPtr> footer_of(const ExtentPtr& extent) override;

  bool drop_damaged(const ExtentPtr& extent, const Error& cause) const {
    return drop_damaged_(extent, cause);
  }

 private:
  friend class CachedExtents;

  bool is_loading() const { return loader_ != nullptr && loader_->is_loading(); }

  bool is_usable(const ExtentPtr& extent) const;
  NodeRef find_loaded(const Digest& key) const;

  const DataDir& dir_;
  const ExtentMap& map_;
  FooterCache& footers_;
  NodeLoader* const loader_;
  const DropDamaged drop_damaged_;
  const Unusable unusable_;
};

// The same for a thread that must not wait: a call that needs the disk fails. For one thread.
class CachedExtents final : public ExtentSource {
 public:
  explicit CachedExtents(StoredExtents& stored) : stored_(stored) {}

  Result<NodeRef> find(const Digest& key) override;
  Attachments attachments_of(const Extent& extent) override { return stored_.attachments_of(extent); }
  Result<FooterCache::FooterPtr> footer_of(const ExtentPtr& extent) override;

  bool needed_the_disk() const { return needed_the_disk_; }

 private:
  Error refuse();

  StoredExtents& stored_;
  bool needed_the_disk_ = false;
};

// The part of an extent's footer that has that node, or the only part of an attachment's.
Result<const BlockFooter*> block_of(const Footer& footer, const NodeRef& node);

}  // namespace statecache::store
