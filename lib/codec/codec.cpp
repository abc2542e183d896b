#include "codec/codec.h"

#include "codec/kernels.h"
#include "codec/rows.h"

namespace statecache::codec {
namespace {

Codec fastest() {
  return Codec(supported_kernels().back());
}

}  // namespace

bool encode(CacheQuantType type, DType dtype, const void* input, Rows rows, void* output) {
  return fastest().encode(type, dtype, input, rows, output);
}

void decode(CacheQuantType type, const void* input, Rows rows, DType dtype, void* output) {
  fastest().decode(type, input, rows, dtype, output);
}

void convert(DType from, const void* input, size_t count, DType to, void* output) {
  fastest().convert(from, input, count, to, output);
}

bool all_finite(DType dtype, const void* input, size_t count) {
  return fastest().all_finite(dtype, input, count);
}

}  // namespace statecache::codec
