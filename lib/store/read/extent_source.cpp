#include "store/read/extent_source.h"

#include <algorithm>

#include "util/fail.h"
#include "util/try.h"

namespace statecache::store {

Result<std::shared_ptr<const BlockFooter>> ExtentSource::stored_block(const NodeRef& node) {
  SC_ASSIGN(const auto footer, footer_of(node.extent));
  SC_ASSIGN(const BlockFooter* block, block_of(*footer, node));
  return std::shared_ptr<const BlockFooter>(footer, block);
}

bool StoredExtents::is_usable(const ExtentPtr& extent) const {
  const Volume& volume = dir_.volume(extent->volume);
  if (volume.is_usable()) {
    return true;
  }
  if (unusable_ == Unusable::Dropped && !volume.may_return_soon()) {
    drop_damaged_(extent, volume.unusable());
  }
  return false;
}

NodeRef StoredExtents::find_loaded(const Digest& key) const {
  NodeRef node = map_.find(key);
  return node && !is_usable(node.extent) ? NodeRef() : node;
}

Attachments StoredExtents::attachments_of(const Extent& extent) {
  Attachments all = map_.attachments_of(extent);
  const auto is_kept = [&](const ExtentPtr& attachment) { return is_usable(attachment); };
  if (all == nullptr || !dir_.has_several() || std::ranges::all_of(*all, is_kept)) {
    return all;
  }
  std::vector<ExtentPtr> kept;
  std::ranges::copy_if(*all, std::back_inserter(kept), is_kept);
  return std::make_shared<const std::vector<ExtentPtr>>(std::move(kept));
}

Result<NodeRef> StoredExtents::find(const Digest& key) {
  // In this order, since the load may end in between.
  const bool may_be_unloaded = is_loading();
  NodeRef node = find_loaded(key);
  if (const NodeRef away =
          !node && unusable_ == Unusable::Dropped && dir_.has_several() ? map_.find(key) : NodeRef();
      away && dir_.volume(away.extent->volume).may_return_soon()) {
    return dir_.volume(away.extent->volume).unusable();
  }
  if (node || !may_be_unloaded) {
    return node;
  }
  SC_TRY(loader_->load(key));
  return find_loaded(key);
}

Result<FooterCache::FooterPtr> StoredExtents::footer_of(const ExtentPtr& extent) {
  auto footer = footers_.get(*extent);
  if (!footer && is_damage(footer.error())) {
    drop_damaged_(extent, footer.error());
  }
  return footer;
}

Error CachedExtents::refuse() {
  needed_the_disk_ = true;
  return {ErrorCode::Busy, "it isn't in memory"};
}

Result<NodeRef> CachedExtents::find(const Digest& key) {
  const bool may_be_unloaded = stored_.is_loading();
  NodeRef node = stored_.find_loaded(key);
  if (!node && may_be_unloaded) {
    return refuse();
  }
  return node;
}

Result<FooterCache::FooterPtr> CachedExtents::footer_of(const ExtentPtr& extent) {
  if (FooterCache::FooterPtr footer = stored_.footers_.find(extent->file.id)) {
    return footer;
  }
  return refuse();
}

Result<const BlockFooter*> block_of(const Footer& footer, const NodeRef& node) {
  const bool is_rows = node.extent->kind == ExtentKind::Rows;
  const size_t place = is_rows ? node.extent->nodes[node.index].block : 0;
  if (place >= footer.blocks.size() ||
      (is_rows && !footer.blocks[place].metadata.tokens.contains(node.tokens()))) {
    return util::fail(ErrorCode::Damaged, "the index contradicts block file {:016x}", footer.file_id);
  }
  return &footer.blocks[place];
}

}  // namespace statecache::store
