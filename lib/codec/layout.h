// ggml's layouts of a group of 32 values, and the constants that every kernel set shares.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "statecache/cache_type.h"
#include "statecache/dtype.h"

namespace statecache::codec {

using Quant = CacheQuantType::Value;

inline constexpr size_t kGroupValues = 32;

constexpr size_t groups_in(size_t values) {
  return (values + kGroupValues - 1) / kGroupValues;
}

// For the three types without groups.
constexpr DType dtype_of(CacheQuantType float_type) {
  if (float_type == Quant::F32) {
    return DType::F32;
  }
  return float_type == Quant::F16 ? DType::F16 : DType::BF16;
}

// A group is an f16 scale, then an f16 minimum and 32 fifth bits where the type has them, then the codes.
// Below eight bits, byte j of the codes holds value j in its low nibble and value j + 16 in its high one.
template <Quant kType>
struct Layout {
  static constexpr bool kHasMinimum = kType == Quant::Q5_1 || kType == Quant::Q4_1;
  static constexpr bool kHasFifthBits = kType == Quant::Q5_1 || kType == Quant::Q5_0;

  static constexpr size_t kMinimumOffset = 2;
  static constexpr size_t kFifthBitsOffset = kHasMinimum ? 4 : 2;
  static constexpr size_t kCodesOffset = kFifthBitsOffset + (kHasFifthBits ? 4 : 0);
  static constexpr size_t kBytes = CacheQuantType(kType).group_bytes();

  static constexpr int kTopCode = kType == Quant::Q8_0 ? 127 : (kHasFifthBits ? 31 : 15);
  // The code that q5_0 and q4_0 give to zero.
  static constexpr int kZeroCode = (kTopCode + 1) / 2;
};

inline constexpr int8_t kIq4NlLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                            1,    13,   25,  38,  53,  69,  89,  113};

// iq4_nl stores a group whose values are all smaller than this as zeros.
inline constexpr float kIq4NlSmallest = 1e-15F;

// 1 / sqrt(32), which makes the Hadamard matrix its own inverse.
inline constexpr float kRotationScale = 0.17677669F;

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

// Calls `body` with `dtype` as a compile-time constant. An integer dtype gives a default result.
template <typename Body>
auto with_float_dtype(DType dtype, Body body) {
  switch (dtype) {
    case DType::F64:
      return body(Constant<DType::F64>());
    case DType::F32:
      return body(Constant<DType::F32>());
    case DType::F16:
      return body(Constant<DType::F16>());
    case DType::BF16:
      return body(Constant<DType::BF16>());
    default:
      return decltype(body(Constant<DType::F32>()))();
  }
}

// Calls `body` with `type` as a compile-time constant. A type without groups gives a default result.
template <typename Body>
auto with_grouped_type(CacheQuantType type, Body body) {
  switch (type) {
    case Quant::Q8_0:
      return body(Constant<Quant::Q8_0>());
    case Quant::Q5_1:
      return body(Constant<Quant::Q5_1>());
    case Quant::Q5_0:
      return body(Constant<Quant::Q5_0>());
    case Quant::Q4_1:
      return body(Constant<Quant::Q4_1>());
    case Quant::Q4_0:
      return body(Constant<Quant::Q4_0>());
    case Quant::Iq4Nl:
      return body(Constant<Quant::Iq4Nl>());
    default:
      return decltype(body(Constant<Quant::Q8_0>()))();
  }
}

}  // namespace statecache::codec
