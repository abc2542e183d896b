#include "store/write/segment_encoder.h"

#include "codec/packing.h"
#include "codec/segment_codec.h"
#include "manifest/stored_size.h"

namespace statecache::store {

void EncodedSegment::count_in(EncodingCounts& counts) const {
  const auto type = segment.type();
  const size_t index = type                  ? type->to_u8()
                       : segment.is_packed() ? EncodingCounts::kPacked
                                             : EncodingCounts::kExact;
  ++counts.segments[index];
  counts.stored_bytes[index] += segment.bytes;
  if (error) {
    ++counts.measured_segments;
    counts.error_sum += *error;
    counts.worst_error = std::max(counts.worst_error, *error);
  }
}

void SegmentEncoder::reset(size_t bytes) {
  if (bytes > capacity_) {
    memory_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
    capacity_ = bytes;
  }
  used_ = 0;
}

EncodedSegment SegmentEncoder::encode(const TensorSpec& tensor, const Digest& key, const model::Piece& piece,
                                      util::Bytes raw, bool may_pack) {
  EncodedSegment encoded{.segment = {.piece = piece}, .stored = raw};
  const size_t count = size_t{piece.rows} * piece.values;
  bool known_finite = !is_float(tensor.dtype);
  const bool is_kept = model::keeps_first_row(tensor) && piece.row_range() == model::Range{0, 1};
  const TensorStorage storage = is_kept ? TensorStorage{} : tensor.storage;
  const codec::Encoded result = codec::encode_segment(storage, tensor.dtype, raw.data(),
                                                      {piece.rows, piece.values}, memory_.get() + used_);
  encoded.error = result.error;
  if (result.type) {
    encoded.stored = {memory_.get() + used_, result.bytes};
    used_ += result.bytes;
    encoded.segment.encoding = model::Segment::encoding_of(*result.type, result.transform);
    known_finite = result.type->group_values() > 1;
  } else if (const auto packed =
                 may_pack && can_pack(tensor) ? codec::pack(raw, memory_.get() + used_) : std::nullopt) {
    encoded.stored = {memory_.get() + used_, packed->bytes};
    used_ += packed->bytes;
    encoded.segment.encoding = model::Segment::kPacked;
    known_finite = !packed->has_non_finite;
  } else {
    encoded.fell_back = storage.type.has_value() && storage.max_error == 0;
  }
  encoded.non_finite = !known_finite && !codec::all_finite(tensor.dtype, raw.data(), count);
  encoded.segment.bytes = static_cast<uint32_t>(encoded.stored.size());
  encoded.segment.checksum = model::segment_checksum(key, encoded.segment, encoded.stored);
  return encoded;
}

}  // namespace statecache::store
