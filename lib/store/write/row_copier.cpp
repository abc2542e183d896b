#include "store/write/row_copier.h"

#include "codec/packing.h"
#include "manifest/stored_size.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

using Rows = RowCopier::Rows;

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

}  // namespace

Status RowCopier::add(const VolumeFile& file, const BlockFooter& source, Range tokens) {
  for (const model::Segment& segment : source.segments) {
    if (segment.piece.tensor >= manifest_.tensors().size() ||
        manifest_.tensors()[segment.piece.tensor].role == Role::State || segment.piece.rows == 0 ||
        segment.bytes < model::parameter_bytes(segment.transform(), segment.piece.values)) {
      return util::fail(ErrorCode::Damaged, "{} contradicts its manifest", util::quote(file.path()));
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

void RowCopier::end_block(BlockFooter& block) {
  std::ranges::sort(pending_, {}, [](const Rows& rows) {
    return std::tuple(rows.segment.piece.tensor, rows.segment.piece.first_row,
                      rows.segment.piece.first_value);
  });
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
    segment.offset = bytes_.size();
    segment.bytes = static_cast<uint32_t>(rows.bytes.size());
    segment.checksum = model::segment_checksum(block.metadata.end_key, segment, util::as_bytes(rows.bytes));
    bytes_ += rows.bytes;
  }
}

void end_block_at(BlockFooter& target, const BlockFooter& source, uint64_t end) {
  const Block block = source.block();
  target.metadata.tokens.end = end;
  target.metadata.end_key = block.key_at(end);
  target.span = block.span({source.block_begin, end});
}

Result<CopiedBlock> head_of(const Manifest& manifest, const VolumeFile& file, const BlockFooter& source,
                            uint64_t end) {
  RowCopier rows(manifest);
  SC_TRY(rows.add(file, source, {source.metadata.tokens.begin, end}));
  BlockFooter footer = source;
  end_block_at(footer, source, end);
  rows.end_block(footer);
  return CopiedBlock{std::move(footer), rows.bytes()};
}

}  // namespace statecache::store
