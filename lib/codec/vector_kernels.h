// A whole kernel set from one instruction set's primitives. Values go from the source's dtype to the
// target's in registers, through the reference's operations in the reference's order.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <string_view>
#include <utility>

#include "codec/kernels.h"
#include "codec/layout.h"
#include "codec/scalar.h"
#include "codec/vector_encode.h"
#include "codec/vector_target.h"

namespace statecache::codec {

// The bits of the smallest f32 magnitude that isn't finite after going to `to` and back to `from`.
constexpr uint32_t first_overflowing(DType from, DType to) {
  if (to == DType::F16) {
    return kF32OverflowingF16;
  }
  if (to == DType::BF16) {
    // Halfway to the bf16 that `from` can't hold: 65536, or infinity.
    return (from == DType::F16 ? std::bit_cast<uint32_t>(65536.0F) : kF32Infinity) - 0x8000;
  }
  return kF32Infinity;
}

// The exponent bits of the values that fill 64 bits.
constexpr uint64_t exponents_of(DType dtype) {
  switch (dtype) {
    case DType::F64:
      return 0x7FF0'0000'0000'0000;
    case DType::F32:
      return kF32Infinity * uint64_t{0x0000'0001'0000'0001};
    default:
      return (dtype == DType::F16 ? kF16Infinity : kBf16Infinity) * uint64_t{0x0001'0001'0001'0001};
  }
}

STATECACHE_BEGIN_VECTOR_CODE

template <typename Isa>
class VectorKernels {
 public:
  static bool encode_groups(CacheQuantType type, DType dtype, const std::byte* input, size_t groups,
                            std::byte* output) {
    const auto kernel = with_grouped_type(type, [dtype](auto as) {
      return with_float_dtype(dtype, [](auto from) { return &encode<decltype(as)::value, from.value>; });
    });
    return kernel != nullptr && kernel(input, groups, output);
  }

  static void decode_groups(CacheQuantType type, const std::byte* input, size_t groups, DType dtype,
                            std::byte* output) {
    const auto kernel = with_grouped_type(type, [dtype](auto as) {
      return with_float_dtype(dtype, [](auto to) { return &decode<decltype(as)::value, to.value>; });
    });
    if (kernel != nullptr) {
      kernel(input, groups, output);
    }
  }

  static bool convert(DType from, const std::byte* input, size_t count, DType to, std::byte* output) {
    const auto kernel = with_float_dtype(from, [to](auto source) {
      return with_float_dtype(
          to, [](auto target) { return &convert_groups<decltype(source)::value, target.value>; });
    });
    const size_t whole = count - count % kGroupValues;
    const bool rest_fits =
        whole == count || reference_kernels().convert(from, input + whole * size_of(from), count - whole, to,
                                                      output + whole * size_of(to));
    return kernel != nullptr && kernel(input, whole / kGroupValues, output) && rest_fits;
  }

  [[gnu::flatten]] static bool all_finite(DType dtype, const std::byte* input, size_t count) {
    // Adding one to an exponent carries into the sign's place only if it is all ones.
    const uint64_t exponents = exponents_of(dtype);
    const uint64_t ones = exponents & ~(exponents << 1);
    const uint64_t signs = exponents + ones;
    constexpr size_t kStepVectors = 4;
    size_t bytes = count * size_of(dtype);
    Words carries{};
    for (; bytes >= kStepVectors * sizeof(Words); bytes -= kStepVectors * sizeof(Words)) {
      STATECACHE_UNROLL
      for (size_t i = 0; i < kStepVectors; ++i, input += sizeof(Words)) {
        Words words;
        std::memcpy(&words, input, sizeof(words));
        carries |= (words & exponents) + ones;
      }
    }
    return Isa::lanes_of(Ints(carries & signs) != 0) == 0 &&
           reference_kernels().all_finite(dtype, input, bytes / size_of(dtype));
  }

  static void rotate_groups(const float* input, size_t groups, const float* means, DType dtype,
                            std::byte* output) {
    const auto kernel = with_float_dtype(dtype, [](auto to) { return &rotate<to.value>; });
    if (kernel != nullptr) {
      kernel(input, groups, means, output);
    }
  }

 private:
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;
  using Codes = typename Isa::Codes;

  static constexpr size_t kParts = kGroupValues / Isa::kLanes;
  static constexpr size_t kStagesBetweenParts = std::countr_zero(kParts);

  [[gnu::noinline]] static bool decodes_finite(CacheQuantType type, const std::byte* batch, DType dtype) {
    std::byte decoded[Isa::kLanes * kGroupValues * size_of(DType::F64)];
    decode_groups(type, batch, Isa::kLanes, dtype, decoded);
    return all_finite(dtype, decoded, Isa::kLanes * kGroupValues);
  }

  // A scale is the end of a long chain of dependent steps. So that the processor has other work meanwhile,
  // each batch's codes are written one turn after its scales are begun.
  template <Quant kType, DType kDType>
  [[gnu::flatten, gnu::noinline]] static bool encode_batches(const std::byte* input, size_t batches,
                                                             std::byte* output) {
    using Batch = BatchEncoder<Isa, kType, kDType>;
    Batch begun[2];
    for (size_t turn = 0; turn <= batches; ++turn) {
      if (turn < batches) {
        begun[turn % 2] = Batch(input + turn * Batch::kInputBytes);
      }
      if (turn == 0) {
        continue;
      }
      const Batch& batch = begun[(turn - 1) % 2];
      const bool surely_held = batch.all_smaller_than(kAlwaysHeld);
      if (!surely_held && !batch.all_smaller_than(kInfinity)) {
        return false;
      }
      batch.write(output);
      if (!surely_held && !decodes_finite(kType, output, kDType)) {
        return false;
      }
      output += Batch::kOutputBytes;
    }
    return true;
  }

  template <Quant kType, DType kDType>
  static bool encode(const std::byte* input, size_t groups, std::byte* output) {
    using Batch = BatchEncoder<Isa, kType, kDType>;
    const size_t batches = groups / Isa::kLanes;
    const size_t rest = groups % Isa::kLanes;
    const bool held = encode_batches<kType, kDType>(input, batches, output);
    if (!held || rest == 0) {
      return held;
    }
    // Spare lanes repeat the last group.
    std::byte values[Batch::kInputBytes];
    for (size_t lane = 0; lane < Isa::kLanes; ++lane) {
      const size_t group = std::min(batches * Isa::kLanes + lane, groups - 1);
      std::memcpy(values + lane * Batch::kGroupBytes, input + group * Batch::kGroupBytes, Batch::kGroupBytes);
    }
    std::byte encoded[Batch::kOutputBytes];
    if (!encode_batches<kType, kDType>(values, 1, encoded)) {
      return false;
    }
    std::memcpy(output + batches * Batch::kOutputBytes, encoded, rest * Layout<kType>::kBytes);
    return true;
  }

  // What the scale multiplies.
  template <Quant kType>
  static void read_levels(const std::byte* group, Floats (&levels)[kParts]) {
    using L = Layout<kType>;
    if constexpr (kType == Quant::Q8_0) {
      Isa::widen(group + L::kCodesOffset, levels);
    } else {
      Codes codes = Isa::load_nibbles(group + L::kCodesOffset);
      if constexpr (L::kHasFifthBits) {
        codes |= Isa::unpack_fifth_bits(read_unaligned<uint32_t>(group + L::kFifthBitsOffset));
      }
      if constexpr (kType == Quant::Iq4Nl) {
        codes = Isa::look_up(kIq4NlLevels, codes);
      } else if constexpr (!L::kHasMinimum) {
        codes -= int8_t{L::kZeroCode};
      }
      Isa::widen(codes, levels);
    }
  }

  template <Quant kType, size_t kCount>
  static void apply_scale(const std::byte* group, Floats (&levels)[kCount]) {
    using L = Layout<kType>;
    Floats scale = Isa::broadcast_f16(group);
    Floats minimum{};
    if constexpr (L::kHasMinimum) {
      minimum = Isa::broadcast_f16(group + L::kMinimumOffset);
      // As in the reference, a minimum that is NaN must be the sum's only NaN.
      scale = minimum <= kInfinity ? scale : Floats{};
    }
    STATECACHE_UNROLL
    for (Floats& level : levels) {
      level = L::kHasMinimum ? scale * level + minimum : scale * level;
    }
  }

  template <DType kDType>
  static void store_group(std::byte* output, const Floats (&values)[kParts]) {
    STATECACHE_UNROLL
    for (size_t part = 0; part < kParts; part += 2) {
      Isa::template store<kDType>(output + part * Isa::kLanes * size_of(kDType), values[part],
                                  values[part + 1]);
    }
  }

  template <Quant kType, DType kDType>
  [[gnu::flatten]] static void decode(const std::byte* input, size_t groups, std::byte* output) {
    for (; groups > 0; --groups) {
      Floats values[kParts];
      read_levels<kType>(input, values);
      apply_scale<kType>(input, values);
      store_group<kDType>(output, values);
      input += Layout<kType>::kBytes;
      output += kGroupValues * size_of(kDType);
    }
  }

  static Floats load_floats(const float* from) {
    return Isa::template load<DType::F32>(reinterpret_cast<const std::byte*>(from));
  }

  // A butterfly between the lanes of one vector. The upper lane of a pair subtracts by adding its negative.
  template <size_t kDistance, size_t... kLane>
  static Floats butterfly(Floats values, std::index_sequence<kLane...>) {
    const Ints signs = {((kLane & kDistance) != 0 ? INT32_MIN : 0)...};
    return __builtin_shufflevector(values, values, (kLane ^ kDistance)...) + Floats(Ints(values) ^ signs);
  }

  template <DType kDType>
  [[gnu::flatten]] static void rotate(const float* input, size_t groups, const float* means,
                                      std::byte* output) {
    constexpr std::make_index_sequence<Isa::kLanes> kEachLane;
    for (size_t first = 0; first < groups * kGroupValues; first += kGroupValues) {
      Floats values[kParts];
      STATECACHE_UNROLL
      for (size_t part = 0; part < kParts; ++part) {
        values[part] = butterfly<1>(load_floats(input + first + part * Isa::kLanes), kEachLane);
        values[part] = butterfly<2>(values[part], kEachLane);
        if constexpr (Isa::kLanes > 4) {
          values[part] = butterfly<4>(values[part], kEachLane);
        }
      }
      STATECACHE_UNROLL
      for (size_t stage = 0; stage < kStagesBetweenParts; ++stage) {
        const size_t distance = size_t{1} << stage;
        STATECACHE_UNROLL
        for (size_t part = 0; part < kParts; ++part) {
          if ((part & distance) == 0) {
            const Floats sum = values[part] + values[part | distance];
            values[part | distance] = values[part] - values[part | distance];
            values[part] = sum;
          }
        }
      }
      STATECACHE_UNROLL
      for (size_t part = 0; part < kParts; ++part) {
        const size_t at = first + part * Isa::kLanes;
        values[part] = values[part] * kRotationScale + load_floats(means + at);
      }
      store_group<kDType>(output + first * size_of(kDType), values);
    }
  }

  template <DType kFrom, DType kTo>
  [[gnu::flatten]] static bool convert_groups(const std::byte* input, size_t groups, std::byte* output) {
    constexpr int kLargestFitting = first_overflowing(kFrom, kTo) - 1;
    constexpr bool kAlwaysFits = size_of(kTo) > size_of(kFrom);
    bool fits = true;
    for (; groups > 0; --groups) {
      Floats values[kParts];
      Ints too_large{};
      STATECACHE_UNROLL
      for (size_t part = 0; part < kParts; ++part) {
        values[part] = Isa::template load<kFrom>(input + part * Isa::kLanes * size_of(kFrom));
        too_large |= (Ints(values[part]) & int{kF32Magnitude}) > kLargestFitting;
      }
      store_group<kTo>(output, values);
      if (!kAlwaysFits && Isa::lanes_of(too_large) != 0 && fits) {
        // No harm is done if those values were infinite or NaN to begin with.
        fits = reference_kernels().convert(kFrom, input, kGroupValues, kTo, output);
      }
      input += kGroupValues * size_of(kFrom);
      output += kGroupValues * size_of(kTo);
    }
    return fits;
  }
};

STATECACHE_END_VECTOR_CODE

template <typename Isa>
constexpr KernelSet vector_kernels(std::string_view name) {
  using Kernels = VectorKernels<Isa>;
  return {name,
          Kernels::encode_groups,
          Kernels::decode_groups,
          Kernels::convert,
          Kernels::all_finite,
          Kernels::rotate_groups};
}

}  // namespace statecache::codec
