// Reads, writes and rounds single values. Narrowing rounds to nearest, ties to even. A NaN keeps its sign
// and the top of its payload and becomes quiet, except from bf16 to f32, which only appends zeros.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "statecache/dtype.h"

namespace statecache::codec {

static_assert(std::numeric_limits<float>::is_iec559 && std::numeric_limits<double>::is_iec559);

inline constexpr uint32_t kF32Magnitude = 0x7FFFFFFF;
inline constexpr uint32_t kF32Infinity = 0x7F800000;
// 65520, halfway from f16's largest value to the next power of two, is the first to round to infinity.
inline constexpr uint32_t kF32OverflowingF16 = 0x477FF000;
inline constexpr uint16_t kF16Infinity = 0x7C00;
inline constexpr uint16_t kBf16Infinity = 0x7F80;
inline constexpr uint16_t kBf16Quiet = 0x0040;

template <typename T>
T read_unaligned(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
void write_unaligned(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

// value / 2^bits, ties to even.
constexpr uint32_t shift_right_rounded(uint32_t value, uint32_t bits) {
  const uint32_t odd = (value >> bits) & 1U;
  return (value + (1U << (bits - 1)) - 1 + odd) >> bits;
}

// f32 has 13 more fraction bits than f16, and an exponent bias that is larger by 112.
inline constexpr uint32_t kF16DroppedBits = 13;
inline constexpr uint32_t kF16BiasDifference = 112U << 23;

constexpr float f16_to_f32(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t magnitude = half & 0x7FFFU;
  uint32_t bits = (magnitude << kF16DroppedBits) + kF16BiasDifference;
  if (magnitude >= kF16Infinity) {
    const uint32_t quiet = magnitude > kF16Infinity ? 0x00400000 : 0;
    bits = kF32Infinity | quiet | (magnitude << kF16DroppedBits);
  } else if (magnitude < 0x0400) {  // subnormal
    bits = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  }
  return std::bit_cast<float>(sign | bits);
}

constexpr uint16_t f32_to_f16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & kF32Magnitude;
  const uint32_t exponent = magnitude >> 23;
  uint32_t half = 0;
  if (magnitude > kF32Infinity) {
    half = 0x7E00 | ((magnitude >> kF16DroppedBits) & 0x03FF);
  } else if (magnitude >= kF32OverflowingF16) {
    half = kF16Infinity;
  } else if (exponent >= 127 - 14) {
    half = shift_right_rounded(magnitude - kF16BiasDifference, kF16DroppedBits);
  } else if (exponent >= 127 - 25) {  // subnormal: a count of 2^-24
    half = shift_right_rounded((magnitude & 0x007FFFFF) | 0x00800000, 126 - exponent);
  }
  return static_cast<uint16_t>(((bits >> 16) & 0x8000) | half);
}

constexpr float bf16_to_f32(uint16_t half) {
  return std::bit_cast<float>(static_cast<uint32_t>(half) << 16);
}

constexpr uint16_t f32_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & kF32Magnitude) > kF32Infinity;
  return static_cast<uint16_t>(is_nan ? (bits >> 16) | kBf16Quiet : shift_right_rounded(bits, 16));
}

template <DType kDType>
float read_as_f32(const std::byte* from) {
  if constexpr (kDType == DType::F64) {
    return static_cast<float>(read_unaligned<double>(from));
  } else if constexpr (kDType == DType::F32) {
    return read_unaligned<float>(from);
  } else if constexpr (kDType == DType::F16) {
    return f16_to_f32(read_unaligned<uint16_t>(from));
  } else {
    return bf16_to_f32(read_unaligned<uint16_t>(from));
  }
}

template <DType kDType>
void write_from_f32(std::byte* to, float value) {
  if constexpr (kDType == DType::F64) {
    write_unaligned(to, static_cast<double>(value));
  } else if constexpr (kDType == DType::F32) {
    write_unaligned(to, value);
  } else if constexpr (kDType == DType::F16) {
    write_unaligned(to, f32_to_f16(value));
  } else {
    write_unaligned(to, f32_to_bf16(value));
  }
}

template <DType kDType>
bool is_finite_at(const std::byte* value) {
  if constexpr (kDType == DType::F64) {
    return std::isfinite(read_unaligned<double>(value));
  } else {
    return std::isfinite(read_as_f32<kDType>(value));
  }
}

template <DType kDType>
bool stays_finite_in(float value) {
  std::byte narrowed[size_of(kDType)];
  write_from_f32<kDType>(narrowed, value);
  return is_finite_at<kDType>(narrowed);
}

}  // namespace statecache::codec
