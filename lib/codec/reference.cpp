// The scalar reference. Each operation and its order decide the bytes, which are those of ggml's `_ref`
// quantizers wherever ggml defines them.
#include <algorithm>
#include <array>
#include <cmath>

#include "codec/kernels.h"
#include "codec/layout.h"
#include "codec/scalar.h"

namespace statecache::codec {
namespace {

using Values = std::array<float, kGroupValues>;

constexpr size_t kHalfGroup = kGroupValues / 2;

// A group's fields before packing. Codes are chosen with the scale and minimum not yet rounded to f16.
struct Quantized {
  float scale = 0;
  float minimum = 0;
  std::array<int, kGroupValues> codes{};
};

// The first value of greatest magnitude, with its sign; +0 if all are zeros.
float peak_of(const Values& values) {
  float peak = 0;
  for (const float value : values) {
    if (std::fabs(value) > std::fabs(peak)) {
      peak = value;
    }
  }
  return peak;
}

// A scale too small to invert is zero in f16 as well, so it is treated as zero here.
float inverse_of(float scale) {
  const float inverse = scale == 0 ? 0 : 1 / scale;
  return std::isfinite(inverse) ? inverse : 0;
}

Quantized quantize_q8_0(const Values& values) {
  Quantized group{.scale = std::fabs(peak_of(values)) / Layout<Quant::Q8_0>::kTopCode};
  const float inverse = inverse_of(group.scale);
  for (size_t i = 0; i < kGroupValues; ++i) {
    group.codes[i] = static_cast<int>(std::round(values[i] * inverse));
  }
  return group;
}

Quantized quantize_around_zero(const Values& values, int zero_code, int top_code) {
  Quantized group{.scale = peak_of(values) / static_cast<float>(-zero_code)};
  const float inverse = inverse_of(group.scale);
  const float bias = static_cast<float>(zero_code) + 0.5F;
  for (size_t i = 0; i < kGroupValues; ++i) {
    group.codes[i] = std::min(top_code, static_cast<int>(values[i] * inverse + bias));
  }
  return group;
}

Quantized quantize_from_minimum(const Values& values, int top_code) {
  // Both searches give the first of equals, which settles the sign of a zero.
  const float minimum = *std::ranges::min_element(values);
  const float maximum = *std::ranges::max_element(values);
  Quantized group{.scale = (maximum - minimum) / static_cast<float>(top_code), .minimum = minimum};
  if (std::isinf(group.scale)) {
    return group;
  }
  const float inverse = inverse_of(group.scale);
  for (size_t i = 0; i < kGroupValues; ++i) {
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): this is ggml's rounding, which defines the bytes
    group.codes[i] = std::min(top_code, static_cast<int>((values[i] - minimum) * inverse + 0.5F));
  }
  return group;
}

// Ties go up.
int nearest_iq4_nl_code(float value) {
  int code = 0;
  for (size_t above = 1; above < std::size(kIq4NlLevels); ++above) {
    const float midpoint = static_cast<float>(kIq4NlLevels[above - 1] + kIq4NlLevels[above]) / 2;
    code += value >= midpoint ? 1 : 0;
  }
  return code;
}

Quantized quantize_iq4_nl(const Values& values) {
  Quantized group;
  const float peak = peak_of(values);
  if (std::fabs(peak) < kIq4NlSmallest) {
    group.codes.fill(nearest_iq4_nl_code(0));
    return group;
  }
  const float inverse = 1 / (peak / kIq4NlLevels[0]);
  // The scale is then refitted to the codes by least squares, each value weighted by its square.
  float numerator = 0;
  float denominator = 0;
  for (size_t i = 0; i < kGroupValues; ++i) {
    group.codes[i] = nearest_iq4_nl_code(values[i] * inverse);
    const float level = kIq4NlLevels[group.codes[i]];
    const float weighted_level = values[i] * values[i] * level;
    numerator += weighted_level * values[i];
    denominator += weighted_level * level;
  }
  group.scale = numerator / denominator;
  return group;
}

template <Quant kType>
Quantized quantize(const Values& values) {
  using L = Layout<kType>;
  if constexpr (kType == Quant::Q8_0) {
    return quantize_q8_0(values);
  } else if constexpr (kType == Quant::Iq4Nl) {
    return quantize_iq4_nl(values);
  } else if constexpr (L::kHasMinimum) {
    return quantize_from_minimum(values, L::kTopCode);
  } else {
    return quantize_around_zero(values, L::kZeroCode, L::kTopCode);
  }
}

template <Quant kType>
Values dequantize(const Quantized& group) {
  Values values;
  for (size_t i = 0; i < kGroupValues; ++i) {
    const int code = group.codes[i];
    if constexpr (kType == Quant::Q8_0) {
      values[i] = group.scale * static_cast<float>(code);
    } else if constexpr (kType == Quant::Iq4Nl) {
      values[i] = group.scale * static_cast<float>(kIq4NlLevels[code]);
    } else if constexpr (Layout<kType>::kHasMinimum) {
      // Which of two NaNs a sum keeps would be the compiler's choice.
      const float step = std::isnan(group.minimum) ? 0 : group.scale;
      values[i] = step * static_cast<float>(code) + group.minimum;
    } else {
      values[i] = group.scale * static_cast<float>(code - Layout<kType>::kZeroCode);
    }
  }
  return values;
}

template <Quant kType>
void pack(const Quantized& group, std::byte* output) {
  using L = Layout<kType>;
  write_from_f32<DType::F16>(output, group.scale);
  if constexpr (L::kHasMinimum) {
    write_from_f32<DType::F16>(output + L::kMinimumOffset, group.minimum);
  }
  if constexpr (L::kHasFifthBits) {
    uint32_t fifth_bits = 0;
    for (size_t i = 0; i < kGroupValues; ++i) {
      fifth_bits |= static_cast<uint32_t>(group.codes[i] >> 4) << i;
    }
    write_unaligned(output + L::kFifthBitsOffset, fifth_bits);
  }
  std::byte* codes = output + L::kCodesOffset;
  if constexpr (kType == Quant::Q8_0) {
    for (size_t i = 0; i < kGroupValues; ++i) {
      write_unaligned(codes + i, static_cast<int8_t>(group.codes[i]));
    }
  } else {
    for (size_t i = 0; i < kHalfGroup; ++i) {
      codes[i] = static_cast<std::byte>((group.codes[i] & 15) | (group.codes[i + kHalfGroup] & 15) << 4);
    }
  }
}

template <Quant kType>
Quantized unpack(const std::byte* input) {
  using L = Layout<kType>;
  Quantized group{.scale = read_as_f32<DType::F16>(input)};
  if constexpr (L::kHasMinimum) {
    group.minimum = read_as_f32<DType::F16>(input + L::kMinimumOffset);
  }
  const std::byte* codes = input + L::kCodesOffset;
  if constexpr (kType == Quant::Q8_0) {
    std::transform(codes, codes + kGroupValues, group.codes.begin(), std::to_integer<int8_t>);
  } else {
    for (size_t i = 0; i < kHalfGroup; ++i) {
      group.codes[i] = std::to_integer<int>(codes[i]) & 15;
      group.codes[i + kHalfGroup] = std::to_integer<int>(codes[i]) >> 4;
    }
  }
  if constexpr (L::kHasFifthBits) {
    const auto fifth_bits = read_unaligned<uint32_t>(input + L::kFifthBitsOffset);
    for (size_t i = 0; i < kGroupValues; ++i) {
      group.codes[i] |= static_cast<int>((fifth_bits >> i) & 1U) << 4;
    }
  }
  return group;
}

Values read_group(DType dtype, const std::byte* input) {
  Values values{};
  with_float_dtype(dtype, [&](auto from) {
    for (size_t i = 0; i < kGroupValues; ++i) {
      values[i] = read_as_f32<from.value>(input + i * size_of(from.value));
    }
  });
  return values;
}

void write_group(const Values& values, DType dtype, std::byte* output) {
  with_float_dtype(dtype, [&](auto to) {
    for (size_t i = 0; i < kGroupValues; ++i) {
      write_from_f32<to.value>(output + i * size_of(to.value), values[i]);
    }
  });
}

bool finite_in(DType dtype, const Values& values) {
  return with_float_dtype(dtype, [&](auto in) {
    return std::ranges::all_of(values,
                               [](float value) { return stays_finite_in<decltype(in)::value>(value); });
  });
}

template <Quant kType>
bool encode_group(DType dtype, const std::byte* input, std::byte* output) {
  const Values values = read_group(dtype, input);
  if (!finite_in(DType::F32, values)) {
    return false;
  }
  pack<kType>(quantize<kType>(values), output);
  return finite_in(dtype, dequantize<kType>(unpack<kType>(output)));
}

bool encode_groups(CacheQuantType type, DType dtype, const std::byte* input, size_t groups,
                   std::byte* output) {
  const auto encode = with_grouped_type(type, [](auto as) { return &encode_group<as.value>; });
  for (size_t i = 0; i < groups; ++i) {
    if (!encode(dtype, input + i * kGroupValues * size_of(dtype), output + i * type.group_bytes())) {
      return false;
    }
  }
  return true;
}

void decode_groups(CacheQuantType type, const std::byte* input, size_t groups, DType dtype,
                   std::byte* output) {
  with_grouped_type(type, [&](auto as) {
    for (size_t i = 0; i < groups; ++i) {
      const Values values = dequantize<as.value>(unpack<as.value>(input + i * type.group_bytes()));
      write_group(values, dtype, output + i * kGroupValues * size_of(dtype));
    }
  });
}

template <DType kFrom, DType kTo>
bool convert_values(const std::byte* input, size_t count, std::byte* output) {
  bool fits = true;
  for (size_t i = 0; i < count; ++i) {
    const std::byte* from = input + i * size_of(kFrom);
    std::byte* to = output + i * size_of(kTo);
    write_from_f32<kTo>(to, read_as_f32<kFrom>(from));
    if (is_finite_at<kFrom>(from) && !stays_finite_in<kFrom>(read_as_f32<kTo>(to))) {
      fits = false;
    }
  }
  return fits;
}

bool convert(DType from, const std::byte* input, size_t count, DType to, std::byte* output) {
  return with_float_dtype(from, [&](auto source) {
    return with_float_dtype(to, [&](auto target) {
      return convert_values<decltype(source)::value, target.value>(input, count, output);
    });
  });
}

bool all_finite(DType dtype, const std::byte* input, size_t count) {
  return with_float_dtype(dtype, [&](auto in) {
    for (size_t i = 0; i < count; ++i) {
      if (!is_finite_at<in.value>(input + i * size_of(in.value))) {
        return false;
      }
    }
    return true;
  });
}

void rotate_groups(const float* input, size_t groups, const float* means, DType dtype, std::byte* output) {
  for (size_t first = 0; first < groups * kGroupValues; first += kGroupValues) {
    Values values;
    std::copy_n(input + first, kGroupValues, values.begin());
    for (size_t distance = 1; distance < kGroupValues; distance *= 2) {
      for (size_t i = 0; i < kGroupValues; ++i) {
        if ((i & distance) == 0) {
          const float sum = values[i] + values[i + distance];
          values[i + distance] = values[i] - values[i + distance];
          values[i] = sum;
        }
      }
    }
    for (size_t i = 0; i < kGroupValues; ++i) {
      values[i] = values[i] * kRotationScale + means[first + i];
    }
    write_group(values, dtype, output + first * size_of(dtype));
  }
}

}  // namespace

const KernelSet& reference_kernels() {
  static constexpr KernelSet kReference = {"reference", encode_groups, decode_groups,
                                           convert,     all_finite,    rotate_groups};
  return kReference;
}

}  // namespace statecache::codec
