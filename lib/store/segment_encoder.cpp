#include "store/segment_encoder.h"

#include "codec/codec.h"

namespace statecache::store {

void SegmentEncoder::reset(size_t bytes) {
  if (bytes > capacity_) {
    memory_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
    capacity_ = bytes;
  }
  used_ = 0;
}

EncodedSegment SegmentEncoder::encode(const TensorSpec& tensor, const Digest& key, const model::Piece& piece,
                                      util::Bytes raw) {
  EncodedSegment encoded{.segment = {.piece = piece}, .stored = raw};
  const size_t count = size_t{piece.rows} * piece.values;
  bool known_finite = !is_float(tensor.dtype);
  if (const auto type = tensor.storage.type) {
    const util::MutableBytes output(memory_.get() + used_, piece.rows * type->row_bytes(piece.values));
    if (tensor.storage.allows_overflow) {
      codec::convert(tensor.dtype, raw.data(), count, DType::F16, output.data());
    } else {
      encoded.fell_back =
          !codec::encode(*type, tensor.dtype, raw.data(), {piece.rows, piece.values}, output.data());
    }
    if (!encoded.fell_back) {
      used_ += output.size();
      encoded.stored = output;
      encoded.segment.encoding = static_cast<CacheQuantType::Value>(*type);
      known_finite = type->group_values() > 1;
    }
  }
  encoded.non_finite = !known_finite && !codec::all_finite(tensor.dtype, raw.data(), count);
  encoded.segment.bytes = static_cast<uint32_t>(encoded.stored.size());
  encoded.segment.checksum = model::segment_checksum(key, encoded.segment, encoded.stored);
  return encoded;
}

}  // namespace statecache::store
