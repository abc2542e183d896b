// How tensors divide into rows, and rows into the pieces that travel and are stored.
//
// A row is one token's values (one pooled step's, on a Div axis) with the other axes flattened in order.
// A state tensor is one row.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "statecache/manifest.h"
#include "statecache/prompt.h"

namespace statecache::model {

// [begin, end) of tokens or rows.
struct Range {
  uint64_t begin = 0;
  uint64_t end = 0;

  bool empty() const { return begin >= end; }
  uint64_t size() const { return empty() ? 0 : end - begin; }
  bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
  Range clip(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }

  bool operator==(const Range&) const = default;
  template <class Archive>
  void serialize(Archive& archive) {
    archive(begin, end);
  }
};

constexpr bool has_number(StateTensorDimension::Kind kind) {
  using Kind = StateTensorDimension::Kind;
  return kind == Kind::PrefixTokensDiv || kind == Kind::PrefixTokensRem || kind == Kind::Fixed;
}

// Whether an append-only tensor can grow along it.
constexpr bool is_token_axis(StateTensorDimension::Kind kind) {
  using Kind = StateTensorDimension::Kind;
  return kind == Kind::PrefixTokens || kind == Kind::PrefixTokensDiv;
}

// The index of the axis along which a tensor grows. Not for state tensors.
size_t token_axis(const TensorSpec& tensor);

// The rows that come into being with those tokens. Not for state tensors.
Range rows_of(const TensorSpec& tensor, Range tokens);

// The rows that a hit of `tokens` tokens returns: all, the last W - 1, or a state tensor's one. Empty for a
// state tensor that is empty or not yet due.
Range rows_of_hit(const Manifest& manifest, uint32_t tensor, uint64_t tokens);

// The values in one row. Only a state tensor's depend on `tokens`. Fails if the tensor would pass
// kMaxTensorBytes at that prefix length.
Result<uint64_t> row_values(const Manifest& manifest, uint32_t tensor, uint64_t tokens);

// The bytes of a row of `values` values, stored as `type`, or exact.
inline uint64_t row_bytes(DType dtype, std::optional<CacheQuantType> type, uint64_t values) {
  return type ? type->row_bytes(values) : values * size_of(dtype);
}

// The greatest length in [1, tokens] at which a hit needs no checkpoint, because every state tensor is
// empty or not yet due there; 0 if there is none. Quick, whatever `tokens` is.
uint64_t last_length_without_checkpoint(const Manifest& manifest, uint64_t tokens);

// Checks a prompt against the limits, its own marks and the manifest's batch.
Status validate_prompt(const Prompt& prompt, uint32_t batch);

// `tokens`, or the start of the mark that a prefix of that length would end inside.
uint64_t outside_marks(const Prompt& prompt, uint64_t tokens);

}  // namespace statecache::model
