// How clients cut tensors into segments, and the room that those take once stored.
#pragma once

#include <algorithm>
#include <cstdint>

#include "statecache/manifest.h"

namespace statecache::model {

// The range of max_error.
constexpr double kLeastMaxError = 1e-9;
constexpr double kGreatestMaxError = 0.5;

// With fewer rows, a mean for each channel would cost more than a bit a value.
constexpr uint64_t kMinCenteredRows = 16;

// What comes before the rows of a segment, where each has `values` values.
constexpr uint64_t parameter_bytes(Transform transform, uint64_t values) {
  return transform == Transform::Centered ? size_of(DType::BF16) * values : 0;
}

// The most values that a client puts in one piece. A power of two, so a cut within a row falls between
// groups. A transform's parameters cost less where more rows share them.
inline uint64_t piece_values(const TensorSpec& tensor) {
  const bool quantized = tensor.storage.type && tensor.storage.type->group_values() > 1;
  const uint64_t kibibytes = tensor.storage.transform ? 512 : (quantized ? 256 : 128);
  return (kibibytes << 10) / size_of(tensor.dtype);
}

// Under max_error any segment may turn out exact, and none turns out larger.
inline std::optional<CacheQuantType> nominal_type(const TensorSpec& tensor) {
  return tensor.storage.max_error > 0 ? std::nullopt : tensor.storage.type;
}

// Models attend heavily to a prompt's first token, which is unlike the rest and would suffer from their
// means. So under a transform its row is a segment of its own, and exact.
inline bool keeps_first_row(const TensorSpec& tensor) {
  return tensor.storage.transform && tensor.role != Role::State;
}

// What that adds to nominal_bytes() of rows that include it.
uint64_t first_row_bytes(const TensorSpec& tensor, uint64_t values);

// How many of the segments of that many rows may have parameters, if the rows start with a block. It never
// falls as `rows` grows.
uint64_t centered_segments(const TensorSpec& tensor, uint32_t block_tokens, uint64_t rows, uint64_t values);

// The payload to plan for.
uint64_t nominal_bytes(const TensorSpec& tensor, uint32_t block_tokens, uint64_t rows, uint64_t values);

}  // namespace statecache::model
