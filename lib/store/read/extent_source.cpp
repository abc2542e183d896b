#include "store/read/extent_source.h"

#include "util/fail.h"
#include "util/try.h"

namespace statecache::store {

Result<NodeRef> StoredExtents::find(const Digest& key) {
  // In this order, since the load may end in between.
  const bool may_be_unloaded = is_loading();
  NodeRef node = map_.find(key);
  if (node || !may_be_unloaded) {
    return node;
  }
  SC_TRY(loader_->load(key));
  return map_.find(key);
}

Result<FooterCache::FooterPtr> StoredExtents::footer_of(const ExtentPtr& extent) {
  auto footer = footers_.get(extent->file);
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
  NodeRef node = stored_.map_.find(key);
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
