#include "statecache/decode.h"

#include <algorithm>
#include <vector>

#include "codec/codec.h"
#include "codec/packing.h"
#include "codec/transform.h"
#include "manifest/geometry.h"
#include "manifest/stored_size.h"
#include "util/fail.h"

namespace statecache {

Status decode_stored(const StoredSegment& segment, DType manifest_dtype, DType dtype,
                     std::span<std::byte> output) {
  if (segment.is_packed) {
    const bool fits = manifest_dtype == DType::BF16 && !segment.type && segment.rows <= UINT32_MAX &&
                      segment.values <= UINT32_MAX;
    const auto packed =
        fits ? codec::PackedValues::parse(segment.bytes, segment.rows * segment.values) : std::nullopt;
    if (!packed) {
      return util::invalid("the segment's bytes aren't {} packed rows of {} bf16 values", segment.rows,
                           segment.values);
    }
    std::vector<std::byte> values(segment.rows * segment.values * size_of(manifest_dtype));
    packed->unpack(0, segment.rows * segment.values, values.data());
    StoredSegment plain = segment;
    plain.bytes = values;
    plain.is_packed = false;
    return decode_stored(plain, manifest_dtype, dtype, output);
  }
  const bool is_copy = !segment.type && manifest_dtype == dtype;
  if (!is_copy && (!is_float(manifest_dtype) || !is_float(dtype))) {
    return util::invalid("{} can't be decoded as {}", to_string(manifest_dtype), to_string(dtype));
  }
  if (segment.transform != Transform::None && (!segment.type || segment.type->group_values() == 1)) {
    return util::invalid("the segment has a transform, and no type with groups");
  }
  if (segment.rows > UINT32_MAX || segment.values > UINT32_MAX / 256 ||
      segment.bytes.size() != segment.rows * model::row_bytes(manifest_dtype, segment.type, segment.values) ||
      segment.parameters.size() != model::parameter_bytes(segment.transform, segment.values) ||
      output.size() != segment.rows * segment.values * size_of(dtype)) {
    return util::invalid("the segment's bytes, its parameters or the output don't suit {} rows of {} values",
                         segment.rows, segment.values);
  }
  if (is_copy) {
    std::ranges::copy(segment.bytes, output.begin());
  } else if (segment.transform != Transform::None) {
    codec::ChannelTransform(segment.values, segment.parameters)
        .decode(*segment.type, segment.bytes.data(), segment.rows, dtype, output.data());
  } else if (segment.type) {
    codec::decode(*segment.type, segment.bytes.data(), {segment.rows, segment.values}, dtype, output.data());
  } else {
    codec::convert(manifest_dtype, segment.bytes.data(), segment.rows * segment.values, dtype, output.data());
  }
  return {};
}

}  // namespace statecache
