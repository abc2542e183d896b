#include "client/segment_checker.h"

#include <algorithm>

#include "client/connection.h"
#include "codec/layout.h"
#include "codec/packing.h"
#include "manifest/stored_size.h"

namespace statecache::client {
namespace {

using model::Range;

constexpr uint64_t kMaxSegmentBytes = 4 * model::kMaxPieceBytes;  // padding and wider types add to a piece

}  // namespace

SegmentChecker::SegmentChecker(const Manifest& manifest, std::span<const Wanted> wanted)
    : manifest_(manifest) {
  progress_.reserve(wanted.size());
  for (size_t index = 0; index < wanted.size(); ++index) {
    if (!wanted[index].rows.empty()) {
      progress_.push_back({index, wanted[index]});
    }
  }
  std::ranges::sort(progress_, {}, [](const Progress& each) { return each.wanted.tensor; });
}

size_t SegmentChecker::place_of(uint32_t tensor) const {
  const auto found = std::ranges::lower_bound(progress_, tensor, {},
                                              [](const Progress& each) { return each.wanted.tensor; });
  return found != progress_.end() && found->wanted.tensor == tensor ? found - progress_.begin()
                                                                    : progress_.size();
}

std::vector<uint32_t> SegmentChecker::tensors() const {
  std::vector<uint32_t> tensors;
  for (const Progress& progress : progress_) {
    tensors.push_back(progress.wanted.tensor);
  }
  return tensors;
}

Range SegmentChecker::wanted_rows(uint32_t tensor) const {
  const size_t place = place_of(tensor);
  return place < progress_.size() ? progress_[place].wanted.rows : Range();
}

Status SegmentChecker::check(const model::FileRead::Item& item) const {
  const model::Segment& segment = item.segment;
  const model::Piece& piece = segment.piece;
  const size_t place = place_of(piece.tensor);
  if (place == progress_.size()) {
    return malformed_reply(fmt::format("it has tensor number {}, which wasn't asked for", piece.tensor));
  }
  const Wanted& wanted = progress_[place].wanted;
  const DType dtype = manifest_.tensors()[piece.tensor].dtype;
  const auto reject = [&](std::string_view fault) {
    return malformed_reply(fmt::format("the segment of {} {}", describe(piece), fault));
  };
  if (item.rows.empty() || !piece.row_range().contains(item.rows) || !wanted.rows.contains(item.rows)) {
    return reject(fmt::format("gives rows {} to {}, expected some of its own within {} to {}",
                              item.rows.begin, item.rows.end, wanted.rows.begin, wanted.rows.end));
  }
  const bool in_row = piece.values > 0 && piece.first_value < wanted.row_values &&
                      piece.values <= wanted.row_values - piece.first_value;
  if (!in_row || piece.first_value % codec::kGroupValues != 0 ||
      (piece.rows > 1 && piece.values != wanted.row_values)) {
    return reject(fmt::format("has {} values from {}, which don't fit a row of {}", piece.values,
                              piece.first_value, wanted.row_values));
  }
  if (segment.is_packed()
          ? dtype != DType::BF16
          : segment.encoding != model::Segment::kExact && (!segment.type() || !is_float(dtype))) {
    return reject(fmt::format("has encoding {}, which {} can't have", segment.encoding, to_string(dtype)));
  }
  if (uint64_t{piece.rows} * piece.values > model::kMaxPieceBytes / size_of(dtype) ||
      segment.bytes > kMaxSegmentBytes || segment.offset > INT64_MAX - kMaxSegmentBytes) {
    return reject("is too large");
  }
  const uint64_t expected = model::parameter_bytes(segment.transform(), piece.values) +
                            piece.rows * model::row_bytes(dtype, segment.type(), piece.values);
  if (segment.is_packed() ? segment.bytes > expected : segment.bytes != expected) {
    return reject(fmt::format("has {} bytes, expected {}", segment.bytes, expected));
  }
  return {};
}

Status SegmentChecker::deliver(const model::FileRead::Item& item, util::Bytes stored, const Sink& sink) {
  const model::Piece& piece = item.segment.piece;
  Progress& progress = progress_[place_of(piece.tensor)];
  const uint64_t first = item.rows.begin * progress.wanted.row_values + piece.first_value;
  if (!progress.values.insert({first, first + item.rows.size() * piece.values})) {
    return malformed_reply(fmt::format("it gives values of {} twice", describe(piece)));
  }
  StoredSegment segment{
      .tensor = manifest_.tensors()[piece.tensor].name,
      .first_row = item.rows.begin,
      .rows = item.rows.size(),
      .first_value = piece.first_value,
      .values = piece.values,
      .type = item.segment.type(),
      .transform = item.segment.transform(),
      .parameters = stored.first(model::parameter_bytes(item.segment.transform(), piece.values))};
  const uint64_t skipped_rows = item.rows.begin - piece.first_row;
  std::vector<std::byte> unpacked;
  if (!item.segment.is_packed()) {
    stored = stored.subspan(segment.parameters.size());
    const size_t row_bytes = stored.size() / piece.rows;
    segment.bytes = stored.subspan(skipped_rows * row_bytes, segment.rows * row_bytes);
  } else if (const auto packed = codec::PackedValues::parse(stored, piece.value_count()); !packed) {
    return malformed_reply(fmt::format("the segment of {} isn't packed as it should be", describe(piece)));
  } else if (segment.rows == piece.rows) {
    segment.bytes = stored;
    segment.is_packed = true;
  } else {
    unpacked.resize(segment.rows * piece.values * size_of(DType::BF16));
    packed->unpack(skipped_rows * piece.values, segment.rows * piece.values, unpacked.data());
    segment.bytes = unpacked;
  }
  sink(progress.index, segment);
  return {};
}

Status SegmentChecker::check_complete() const {
  for (const Progress& progress : progress_) {
    const auto& [tensor, rows, row_values] = progress.wanted;
    const auto gaps = progress.values.gaps({rows.begin * row_values, rows.end * row_values});
    if (!gaps.empty()) {
      return malformed_reply(fmt::format("it lacks values of row {} of tensor {}",
                                         gaps.front().begin / row_values,
                                         util::quote(manifest_.tensors()[tensor].name)));
    }
  }
  return {};
}

std::string SegmentChecker::describe(const model::Piece& piece) const {
  const Range rows = piece.row_range();
  return fmt::format("tensor {}, rows {} to {},", util::quote(manifest_.tensors()[piece.tensor].name),
                     rows.begin, rows.end);
}

}  // namespace statecache::client
