// What one instruction set supplies to the codecs. Kernels see only whole groups: rows, padding and the
// floating-point environment are the business of Codec (rows.h), through which they must be called.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "statecache/cache_type.h"
#include "statecache/dtype.h"

namespace statecache::codec {

// Kernels keep no state and take memory of any alignment.
struct KernelSet {
  std::string_view name;

  // For the six types with groups. False as for codec::encode.
  bool (*encode_groups)(CacheQuantType type, DType dtype, const std::byte* input, size_t groups,
                        std::byte* output);
  void (*decode_groups)(CacheQuantType type, const std::byte* input, size_t groups, DType dtype,
                        std::byte* output);

  // For two different dtypes. Always converts everything, and returns whether each finite value would
  // still be finite if it were converted back.
  bool (*convert)(DType from, const std::byte* input, size_t count, DType to, std::byte* output);

  bool (*all_finite)(DType dtype, const std::byte* input, size_t count);

  // Multiplies each group by the Hadamard matrix, without normalizing it, in butterflies of distance 1, 2,
  // 4, 8 and 16. Each value is then multiplied by kRotationScale, and its mean is added.
  void (*rotate_groups)(const float* input, size_t groups, const float* means, DType dtype,
                        std::byte* output);
};

// Plain scalar code, which defines the bytes that every other set must give.
const KernelSet& reference_kernels();

#if defined(__x86_64__)
// Needs AVX2 and F16C.
const KernelSet& avx2_kernels();
#elif defined(__AARCH64EL__)
// Every 64-bit Arm processor that runs Linux has NEON.
const KernelSet& neon_kernels();
#endif

// The sets that this processor can run, from the reference to the fastest.
std::span<const KernelSet> supported_kernels();

}  // namespace statecache::codec
