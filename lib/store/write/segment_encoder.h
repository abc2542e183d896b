// Turns pieces into segments: quantizes or packs them, and checksums them. For one thread at a time.
#pragma once

#include <memory>

#include "store/encoding_counts.h"
#include "tensor/segment.h"

namespace statecache::store {

struct EncodedSegment {
  model::Segment segment;  // without its offset
  util::Bytes stored;
  bool fell_back = false;  // exact, because its type can't hold the values
  bool non_finite = false;
  std::optional<double> error;  // relative RMS, where it was measured

  void count_in(EncodingCounts& counts) const;
};

inline bool can_pack(const TensorSpec& tensor) {
  return tensor.dtype == DType::BF16 && !tensor.storage.type;
}

class SegmentEncoder {
 public:
  // `stored` is `raw` itself, or memory of this encoder that lasts until reset().
  EncodedSegment encode(const TensorSpec& tensor, const Digest& key, const model::Piece& piece,
                        util::Bytes raw, bool may_pack);
  // Makes room for the next pieces, whose codec::most_encoded_bytes, or raw bytes if they may be packed, add
  // up to at most `bytes`.
  void reset(size_t bytes);

 private:
  std::unique_ptr<std::byte[]> memory_;
  size_t capacity_ = 0;
  size_t used_ = 0;
};

}  // namespace statecache::store
