// Quantization and float conversion, on the best vector kernels that the processor has.
//
// Every function is thread-safe, takes memory of any alignment, and gives the bytes of the scalar
// reference. Input and output don't overlap. Every DType here is a float type.
#pragma once

#include <cstddef>

#include "statecache/cache_type.h"
#include "statecache/dtype.h"

namespace statecache::codec {

// `count` rows of `values` values, one after the other. Encoded, each takes type.row_bytes(values).
struct Rows {
  size_t count = 0;
  size_t values = 0;
};

// A row that isn't whole groups is padded with its last value. Returns false, with `output` undefined,
// where the type can't hold the values: a finite one would come back as infinity or NaN in `dtype`, or a
// type with groups meets one that isn't finite.
[[nodiscard]] bool encode(CacheQuantType type, DType dtype, const void* input, Rows rows, void* output);

// Gives the rows without their padding.
void decode(CacheQuantType type, const void* input, Rows rows, DType dtype, void* output);

// Between equal dtypes a copy; otherwise through f32, ties to even, with overflow to infinity.
// KvStorage::F16 is a conversion to F16.
void convert(DType from, const void* input, size_t count, DType to, void* output);

bool all_finite(DType dtype, const void* input, size_t count);

}  // namespace statecache::codec
