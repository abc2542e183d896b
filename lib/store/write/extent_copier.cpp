#include "store/write/extent_copier.h"

#include "store/write/row_copier.h"
#include "util/try.h"

namespace statecache::store {
namespace {

Error gone() {
  return util::fail(ErrorCode::LeaseGone, "it was removed while it was being copied");
}

// Builds a file in memory, block by block.
class CopyBuilder {
 public:
  CopyBuilder(const DataDir& dir, StoredExtents& extents, const Manifest& manifest)
      : dir_(dir), extents_(extents), rows_(manifest) {}

  // Consecutive nodes of one extent, which lie in one block.
  Status add(std::span<const NodeRef> copied) {
    const ExtentPtr& extent = copied.front().extent;
    SC_ASSIGN(const auto source, extents_.stored_block(copied.front()));
    const Range tokens{copied.front().tokens().begin, copied.back().tokens().end};
    if (footer.blocks.empty() || extent->is_batch() ||
        footer.blocks.back().block_begin != source->block_begin) {
      end_block();
      footer.blocks.push_back(*source);
      footer.blocks.back().metadata.tokens.begin = tokens.begin;
    }
    BlockFooter& target = footer.blocks.back();
    end_block_at(target, *source, tokens.end);
    target.file_id = std::min(target.file_id, source->file_id);
    target.metadata.generation = std::max(target.metadata.generation, source->metadata.generation);
    for (const NodeRef& node : copied) {
      nodes.push_back({node.key(), static_cast<uint32_t>(node.tokens().end),
                       static_cast<uint32_t>(footer.blocks.size() - 1)});
    }
    Status read = read_rows(*extent, *source, tokens);
    if (!read && is_damage(read.error())) {
      extents_.drop_damaged(extent, read.error());
    }
    return read;
  }

  void end_block() {
    if (!footer.blocks.empty()) {
      rows_.end_block(footer.blocks.back());
    }
  }

  const std::string& segments() const { return rows_.bytes(); }

  Footer footer;
  std::vector<Node> nodes;

 private:
  Status read_rows(const Extent& extent, const BlockFooter& source, Range tokens) {
    SC_ASSIGN(const VolumeFile file, open_block_file(dir_, extent));
    return rows_.add(file, source, tokens);
  }

  const DataDir& dir_;
  StoredExtents& extents_;
  RowCopier rows_;
};

}  // namespace

Result<Removed> ExtentCopier::replace_with_copy(std::span<const NodeRef> nodes) {
  const ModelNamespace& scope = nodes.front().extent->model->scope;
  SC_ASSIGN(const auto manifest, manifests_.find(scope.manifest));
  if (!manifest) {
    return gone();
  }
  SC_TRY(allocator_.prepare());
  ExtentRefs originals(refs_);
  CopyBuilder copy(dir_, extents_, *manifest);
  for (auto first = nodes.begin(); first != nodes.end();) {
    const ExtentPtr& extent = first->extent;
    const auto last = std::find_if(first, nodes.end(), [&](const NodeRef& node) {
      return node.extent != extent || extent->nodes[node.index].block != extent->nodes[first->index].block;
    });
    if ((originals.extents().empty() || originals.extents().back() != extent) && !originals.add(extent)) {
      return gone();
    }
    SC_TRY(copy.add({first, last}));
    first = last;
  }
  copy.end_block();

  NewFiles files(allocator_, scope.namespace_name, 1);
  copy.footer.file_id = files.id_of(0);
  copy.footer.chaining = nodes.size() == 1 ? Chaining::Prefix : nodes.front().extent->chaining;
  uint64_t bytes = copy.segments().size();
  for (const BlockFooter& block : copy.footer.blocks) {
    bytes += footer_bytes_of(block);
  }
  bytes = util::disk_bytes_of(bytes);
  const auto has_original_on_disk = [&] {
    return !std::ranges::all_of(originals.extents(), &Extent::is_in_memory);
  };
  // A merge only makes reads quicker, so it competes for the write budget. A removal insists.
  const bool is_merge = originals.extents().size() > 1;
  SC_TRY(files.reserve(bytes, {has_original_on_disk(),
                               is_merge ? std::optional(short_key(nodes.back().key())) : std::nullopt}));
  SC_TRY(files.place(0, bytes));
  SC_TRY(files.claim(0, bytes));
  SC_ASSIGN(const VolumeFile file, files.open(0));
  SC_TRY(file.write_at(0, copy.segments()));
  SC_ASSIGN(const FinishedFile finished, files.finish(file, copy.segments().size(), std::move(copy.footer)));
  // The originals may be synced, so the copy must be before it takes their place. And the puts that brought
  // them must be, since recovery couldn't take such a put out of the copy again.
  SC_TRY(file.sync());
  SC_TRY(file.volume().sync_shard(Volume::shard_of(finished.info.id)));
  SC_TRY(syncer_.sync_puts());

  ExtentRecord record = record_of_file(*finished.footer, finished.info, finished.volume);
  record.nodes = std::move(copy.nodes);
  const ExtentPtr extent(new Extent(std::move(record)));
  Removed removed;
  const auto replace = [&](Catalog& catalog) -> Status {
    if (std::ranges::any_of(originals.extents(), &Extent::is_gone) ||
        (extent->is_in_memory() && has_original_on_disk())) {
      return gone();
    }
    removed = catalog.replace(originals.extents(), extent);
    files.keep({&extent, 1});
    return {};
  };
  SC_TRY(committer_.commit(replace, Committer::Sync::Yes));
  return removed;
}

}  // namespace statecache::store
