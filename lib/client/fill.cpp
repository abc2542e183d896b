#include "client/fill.h"

#include <algorithm>

#include "codec/codec.h"
#include "codec/layout.h"
#include "codec/packing.h"
#include "codec/transform.h"

namespace statecache::client {
namespace {

constexpr uint64_t kDecodeChunkBytes = 64 << 10;

// Whether the segment's bytes are plain values of that dtype.
bool is_stored_as(DType dtype, const StoredSegment& segment, DType manifest_dtype) {
  if (segment.type) {
    return segment.type->group_values() == 1 && codec::dtype_of(*segment.type) == dtype;
  }
  return !segment.is_packed && manifest_dtype == dtype;
}

}  // namespace

void fill(const Layout& layout, const StoredSegment& segment, DType manifest_dtype, Stores stores,
          Scratch& scratch) {
  const model::Range values{segment.first_value, segment.first_value + segment.values};
  const uint64_t end_row = segment.first_row + segment.rows;
  if (is_stored_as(layout.dtype(), segment, manifest_dtype)) {
    layout.scatter({{segment.first_row, end_row}, values}, segment.bytes.data(), stores);
    return;
  }
  // A few rows at a time, so that the decoded values stay in the cache until they are scattered.
  const uint64_t stored_row_bytes = segment.bytes.size() / segment.rows;
  const uint64_t row_bytes = segment.values * size_of(layout.dtype());
  const uint64_t step = std::clamp<uint64_t>(kDecodeChunkBytes / row_bytes, 1, segment.rows);
  const auto packed = segment.is_packed
                          ? codec::PackedValues::parse(segment.bytes, segment.rows * segment.values)
                          : std::nullopt;
  const bool converts_unpacked = packed && layout.dtype() != manifest_dtype;
  const uint64_t unpacked_bytes = converts_unpacked ? step * segment.values * size_of(manifest_dtype) : 0;
  std::byte* decoded = scratch.get(step * row_bytes + unpacked_bytes).data();
  std::optional<codec::ChannelTransform> transform;
  if (segment.transform != Transform::None) {
    transform.emplace(segment.values, segment.parameters);
  }
  for (uint64_t row = segment.first_row; row < end_row; row += step) {
    const uint64_t rows = std::min(step, end_row - row);
    const std::byte* stored = segment.bytes.data() + (row - segment.first_row) * stored_row_bytes;
    if (packed) {
      std::byte* unpacked = converts_unpacked ? decoded + step * row_bytes : decoded;
      packed->unpack((row - segment.first_row) * segment.values, rows * segment.values, unpacked);
      if (converts_unpacked) {
        codec::convert(manifest_dtype, unpacked, rows * segment.values, layout.dtype(), decoded);
      }
    } else if (transform) {
      transform->decode(*segment.type, stored, rows, layout.dtype(), decoded);
    } else if (segment.type) {
      codec::decode(*segment.type, stored, {rows, segment.values}, layout.dtype(), decoded);
    } else {
      codec::convert(manifest_dtype, stored, rows * segment.values, layout.dtype(), decoded);
    }
    layout.scatter({{row, row + rows}, values}, decoded, stores);
  }
}

}  // namespace statecache::client
