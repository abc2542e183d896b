// What a tensor's storage rules make of one segment's values. Thread-safe.
#pragma once

#include <cstddef>
#include <optional>

#include "codec/codec.h"

namespace statecache::codec {

struct Encoded {
  std::optional<CacheQuantType> type;  // nothing: keep the input as it is
  Transform transform = Transform::None;
  size_t bytes = 0;             // written: the transform's parameters, then the rows
  std::optional<double> error;  // relative RMS, as read in the dtype; only under max_error or a transform
};

// The room that `output` needs.
size_t most_encoded_bytes(const TensorStorage& storage, DType dtype, Rows rows);

Encoded encode_segment(const TensorStorage& storage, DType dtype, const void* input, Rows rows, void* output);

// The other way, for a segment that has a type.
void decode_segment(const Encoded& encoded, const void* input, Rows rows, DType dtype, void* output);

// Sums of squares, in a type that holds those of any f64.
struct ErrorSums {
  long double error = 0;
  long double signal = 0;

  // For finite values.
  void add(DType dtype, const void* original, const void* decoded, size_t count);
  double relative_rms() const;
};

}  // namespace statecache::codec
