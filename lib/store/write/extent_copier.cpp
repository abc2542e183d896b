#include "store/write/extent_copier.h"

#include "codec/packing.h"
#include "manifest/stored_size.h"
#include "util/try.h"

namespace statecache::store {
namespace {

Error gone() {
  return util::fail(ErrorCode::LeaseGone, "it was removed while it was being copied");
}

// Some of a stored segment's rows.
struct Rows {
  model::Segment segment;
  std::string bytes;
  bool was_packed = false;  // it is exact now
};

// A segment holds any parameters of its transform, and then its rows, each of which stands alone.
Rows cut(const model::Segment& whole, std::string_view stored, Range rows) {
  const size_t parameter_bytes = model::parameter_bytes(whole.transform(), whole.piece.values);
  const size_t row_bytes = (stored.size() - parameter_bytes) / whole.piece.rows;
  Rows part{whole, std::string(stored.substr(0, parameter_bytes))};
  part.bytes += stored.substr(parameter_bytes + (rows.begin - whole.piece.first_row) * row_bytes,
                              rows.size() * row_bytes);
  part.segment.piece.first_row = static_cast<uint32_t>(rows.begin);
  part.segment.piece.rows = static_cast<uint32_t>(rows.size());
  return part;
}

void pack_again(Rows& rows) {
  std::vector<std::byte> output(rows.bytes.size());
  if (const auto packed = codec::pack(util::as_bytes(rows.bytes), output.data())) {
    rows.bytes = util::as_text(std::span(output).first(packed->bytes));
    rows.segment.encoding = model::Segment::kPacked;
  }
}

// Whether a put could have sent the two as one piece, and would have got the same bytes.
bool can_join(const TensorSpec& tensor, const model::Segment& first, const model::Segment& next) {
  const model::Piece& piece = first.piece;
  return next.piece.tensor == piece.tensor && next.encoding == first.encoding &&
         first.transform() == Transform::None && piece.first_value == 0 && next.piece.first_value == 0 &&
         next.piece.values == piece.values && next.piece.first_row == piece.row_range().end &&
         (uint64_t{piece.rows} + next.piece.rows) * piece.values <= model::piece_values(tensor);
}

// Builds a file in memory, block by block.
class CopyBuilder {
 public:
  CopyBuilder(const DataDir& dir, StoredExtents& extents, const Manifest& manifest)
      : dir_(dir), extents_(extents), manifest_(manifest) {}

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
    const Block block = source->block();
    target.file_id = std::min(target.file_id, source->file_id);
    target.metadata.tokens.end = tokens.end;
    target.metadata.end_key = block.key_at(tokens.end);
    target.metadata.generation = std::max(target.metadata.generation, source->metadata.generation);
    target.span = block.span({source->block_begin, tokens.end});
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
    if (footer.blocks.empty()) {
      return;
    }
    std::ranges::sort(pending_, {}, [](const Rows& rows) {
      return std::tuple(rows.segment.piece.tensor, rows.segment.piece.first_row,
                        rows.segment.piece.first_value);
    });
    BlockFooter& block = footer.blocks.back();
    block.segments.clear();
    block.raw_bytes = 0;
    std::vector<Rows> joined;
    for (Rows& rows : std::exchange(pending_, {})) {
      const model::Piece& piece = rows.segment.piece;
      const TensorSpec& tensor = manifest_.tensors()[piece.tensor];
      block.raw_bytes += piece.value_count() * size_of(tensor.dtype);
      if (!joined.empty() && can_join(tensor, joined.back().segment, rows.segment)) {
        joined.back().segment.piece.rows += piece.rows;
        joined.back().bytes += rows.bytes;
        joined.back().was_packed |= rows.was_packed;
      } else {
        joined.push_back(std::move(rows));
      }
    }
    for (Rows& rows : joined) {
      if (rows.was_packed) {
        pack_again(rows);
      }
      model::Segment& segment = block.segments.emplace_back(rows.segment);
      segment.offset = bytes.size();
      segment.bytes = static_cast<uint32_t>(rows.bytes.size());
      segment.checksum = model::segment_checksum(block.metadata.end_key, segment, util::as_bytes(rows.bytes));
      bytes += rows.bytes;
    }
  }

  Footer footer;
  std::vector<Node> nodes;
  std::string bytes;  // the segments

 private:
  Status read_rows(const Extent& extent, const BlockFooter& source, Range tokens) {
    SC_ASSIGN(const VolumeFile file, open_block_file(dir_, extent));
    for (const model::Segment& segment : source.segments) {
      if (segment.piece.tensor >= manifest_.tensors().size() || segment.piece.rows == 0 ||
          segment.bytes < model::parameter_bytes(segment.transform(), segment.piece.values)) {
        return util::fail(ErrorCode::Damaged, "block file {:016x} contradicts its manifest", extent.file.id);
      }
      const Range rows =
          segment.piece.row_range().clip(model::rows_of(manifest_.tensors()[segment.piece.tensor], tokens));
      if (!rows.empty()) {
        model::Segment plain = segment;
        SC_ASSIGN(const std::string stored, read_unpacked(file, source.metadata.end_key, plain));
        pending_.push_back(cut(plain, stored, rows));
        pending_.back().was_packed = segment.is_packed();
      }
    }
    return {};
  }

  const DataDir& dir_;
  StoredExtents& extents_;
  const Manifest& manifest_;
  std::vector<Rows> pending_;  // of the last block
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
  uint64_t bytes = copy.bytes.size();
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
  SC_TRY(file.write_at(0, copy.bytes));
  SC_ASSIGN(const FinishedFile finished, files.finish(file, copy.bytes.size(), std::move(copy.footer)));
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
