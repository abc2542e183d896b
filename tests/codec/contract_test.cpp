// What every kernel set must give, from known answers. ggml-blocks.safetensors holds `input` and, for each
// type with groups, its bytes and their decoded values from ggml 0.12's `_ref` functions, built without FMA.
#include <cfenv>
#include <cmath>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>

#include "codec/codec.h"
#include "codec/support.h"

#if defined(__x86_64__)
#include <pmmintrin.h>
#elif defined(__aarch64__)
#include <fpu_control.h>
#endif

namespace statecache::codec::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
// Enough for whole vectors and a scalar rest.
constexpr size_t kRepeats = 4 * kGroup + 3;

Bytes ggml_tensor(std::string_view name) {
  std::ifstream file(STATECACHE_GGML_VECTORS, std::ios::binary);
  file.exceptions(std::ios::failbit);
  uint64_t header_bytes = 0;
  file.read(reinterpret_cast<char*>(&header_bytes), sizeof(header_bytes));
  std::string header(header_bytes, ' ');
  file.read(header.data(), std::ssize(header));
  const nlohmann::json offsets = nlohmann::json::parse(header).at(std::string(name)).at("data_offsets");
  Bytes bytes(offsets[1].get<size_t>() - offsets[0].get<size_t>());
  file.seekg(offsets[0].get<std::streamoff>(), std::ios::cur);
  file.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
  return bytes;
}

Bytes repeated(DType dtype, double value, size_t count = kRepeats) {
  return as(dtype, std::vector<double>(count, value));
}

Bytes ones_but(DType dtype, size_t count, size_t place, double value) {
  std::vector<double> values(count, 1);
  values[place] = value;
  return as(dtype, values);
}

Bytes halves(uint16_t bits) {
  return bytes_of(std::vector<uint16_t>(kRepeats, bits));
}

class Contract : public KernelTest {};
INSTANTIATE_TEST_SUITE_P(Kernels, Contract, testing::Range<size_t>(0, supported_kernels().size()),
                         KernelTest::name);

TEST_P(Contract, EncodesAsGgmlDoes) {
  constexpr size_t kGroupsExactInF16 = 192;
  const Bytes input = ggml_tensor("input");
  ASSERT_EQ(input.size(), 256 * kGroup * sizeof(float));
  const Bytes doubles = codec_.convert(DType::F32, input, DType::F64);
  const Bytes f16 =
      codec_.convert(DType::F32, slice(input, 0, kGroupsExactInF16 * kGroup * sizeof(float)), DType::F16);
  for (const Type type : kGroupedTypes) {
    const Bytes expected = ggml_tensor(to_string(type));
    EXPECT_TRUE(same_bytes(codec_.encode(type, DType::F32, input), expected)) << type;
    EXPECT_TRUE(same_bytes(codec_.encode(type, DType::F64, doubles), expected)) << type;
    EXPECT_TRUE(same_bytes(codec_.encode(type, DType::F16, f16),
                           slice(expected, 0, kGroupsExactInF16 * type.group_bytes())))
        << type;
  }
}

TEST_P(Contract, DecodesAsGgmlDoes) {
  for (const Type type : kGroupedTypes) {
    const Bytes encoded = ggml_tensor(to_string(type));
    const Bytes expected = ggml_tensor(std::string(to_string(type)) + ".decoded");
    for (const DType dtype : kFloatDTypes) {
      EXPECT_TRUE(
          same_bytes(codec_.decode(type, encoded, dtype), reference().convert(DType::F32, expected, dtype)))
          << type << " to " << to_string(dtype);
    }
  }
}

TEST_P(Contract, RoundsF64ThroughF32) {
  const Bytes input = repeated(DType::F64, 1 + 0x1p-11 + 0x1p-30);
  EXPECT_EQ(codec_.convert(DType::F64, input, DType::F16), halves(0x3C00));
  EXPECT_EQ(codec_.encode(Type::F16, DType::F64, input), halves(0x3C00));
  EXPECT_EQ(codec_.convert(DType::F64, repeated(DType::F64, 1 + 0x1p-8 + 0x1p-30), DType::BF16),
            halves(0x3F80));
}

TEST_P(Contract, NarrowsToNearestWithTiesToEven) {
  const struct {
    double value;
    uint16_t f16;
    uint16_t bf16;
  } cases[] = {
      {-0.0, 0x8000, 0x8000},
      {1 + 0x1p-11, 0x3C00, 0x3F80},
      {1 + 0x1p-11 + 0x1p-23, 0x3C01, 0x3F80},
      {1 + 0x3p-11, 0x3C02, 0x3F80},
      {1 + 0x1p-8, 0x3C04, 0x3F80},
      {1 + 0x1p-8 + 0x1p-23, 0x3C04, 0x3F81},
      {1 + 0x3p-8, 0x3C0C, 0x3F82},
      {0x1p-24, 0x0001, 0x3380},
      {0x1p-25, 0x0000, 0x3300},
      {0x3p-25, 0x0002, 0x33C0},
      {-0x1p-133, 0x8000, 0x8001},
      {65504, 0x7BFF, 0x4780},
      {65519, 0x7BFF, 0x4780},
      {65520, 0x7C00, 0x4780},
      {std::numeric_limits<float>::max(), 0x7C00, 0x7F80},
      {-kInfinity, 0xFC00, 0xFF80},
      {kNan, 0x7E00, 0x7FC0},
  };
  for (const auto& known : cases) {
    const Bytes input = repeated(DType::F32, known.value);
    EXPECT_EQ(codec_.convert(DType::F32, input, DType::F16), halves(known.f16)) << known.value;
    EXPECT_EQ(codec_.convert(DType::F32, input, DType::BF16), halves(known.bf16)) << known.value;
  }
}

TEST_P(Contract, ANanWithALowPayloadStaysNan) {
  const Bytes input = bytes_of(std::vector<uint32_t>(kRepeats, 0x7F800001));
  EXPECT_EQ(codec_.convert(DType::F32, input, DType::F16), halves(0x7E00));
  EXPECT_EQ(codec_.convert(DType::F32, input, DType::BF16), halves(0x7FC0));
  EXPECT_EQ(codec_.convert(DType::F32, input, DType::F32), input);
}

TEST_P(Contract, WidensEveryFiniteF16Exactly) {
  std::vector<uint16_t> input;
  std::vector<double> expected;
  for (uint16_t bits = 0; bits < 0x7C00; ++bits) {
    const int exponent = bits >> 10;
    const int fraction = bits & 0x3FF;
    input.push_back(bits);
    expected.push_back(exponent == 0 ? std::ldexp(fraction, -24)
                                     : std::ldexp(1024 + fraction, exponent - 25));
  }
  EXPECT_TRUE(same_bytes(codec_.convert(DType::F16, bytes_of(input), DType::F64), bytes_of(expected)));
  EXPECT_TRUE(same_bytes(codec_.convert(DType::F64, bytes_of(expected), DType::F16), bytes_of(input)));
}

TEST_P(Contract, RefusesWhatWouldNotComeBackFinite) {
  const struct {
    Type type;
    DType dtype;
    double value;
    bool held;
  } cases[] = {
      {Type::Q8_0, DType::F16, 65504, false},  // comes back as 516 * 127
      {Type::Q8_0, DType::F32, 65504, true},       {Type::Q8_0, DType::F16, 60000, true},
      {Type::Q4_0, DType::F16, 65504, true},       {Type::Q8_0, DType::F32, 8e6, true},
      {Type::Q8_0, DType::F32, 9e6, false},  // the scale overflows
      {Type::Q5_0, DType::BF16, 2e6, false},       {Type::Q4_1, DType::F32, 7e4, true},
      {Type::Q4_1, DType::F32, -7e4, false},  // the minimum overflows
      {Type::Iq4Nl, DType::F32, 1e30, false},      {Type::Q5_1, DType::F64, 1e300, false},
      {Type::F16, DType::F32, 65519, true},        {Type::F16, DType::F32, -65520, false},
      {Type::F16, DType::BF16, 65536, false},      {Type::BF16, DType::F16, 65376, true},
      {Type::BF16, DType::F16, 65408, false},      {Type::BF16, DType::F32, 0x1.FEFFFEp127, true},
      {Type::BF16, DType::F32, 0x1.FFp127, false}, {Type::F32, DType::F64, 3e38, true},
      {Type::F32, DType::F64, 1e39, false},
  };
  constexpr size_t kCount = 9 * kGroup + 5;
  for (const auto& known : cases) {
    for (size_t place = 0; place < kCount; place += 29) {
      EXPECT_EQ(codec_.encode(known.type, known.dtype, ones_but(known.dtype, kCount, place, known.value))
                    .has_value(),
                known.held)
          << known.value << " as " << known.type << " from " << to_string(known.dtype) << " at " << place;
    }
  }
}

TEST_P(Contract, OnlyTheFloatTypesHoldNanAndInfinity) {
  constexpr size_t kCount = 9 * kGroup + 5;
  for (const DType dtype : kFloatDTypes) {
    for (const double value : {kInfinity, -kInfinity, kNan, -kNan}) {
      for (size_t place = 0; place < kCount; place += 29) {
        const Bytes input = ones_but(dtype, kCount, place, value);
        for (const Type type : kAllTypes) {
          EXPECT_EQ(codec_.encode(type, dtype, input).has_value(), type.group_values() == 1)
              << value << " as " << type << " from " << to_string(dtype) << " at " << place;
        }
      }
    }
  }
}

TEST_P(Contract, FindsOneValueThatIsNotFinite) {
  const std::pair<DType, double> largest[] = {{DType::F64, std::numeric_limits<double>::max()},
                                              {DType::F32, std::numeric_limits<float>::max()},
                                              {DType::F16, 65504},
                                              {DType::BF16, 0x1.FEp127}};
  for (const auto& [dtype, value] : largest) {
    EXPECT_TRUE(codec_.all_finite(dtype, repeated(dtype, value))) << to_string(dtype);
    EXPECT_TRUE(codec_.all_finite(dtype, repeated(dtype, -value))) << to_string(dtype);
    for (size_t place = 0; place < kRepeats; ++place) {
      for (const double bad : {kInfinity, -kInfinity, kNan}) {
        EXPECT_FALSE(codec_.all_finite(dtype, ones_but(dtype, kRepeats, place, bad)))
            << to_string(dtype) << " at " << place;
      }
    }
  }
}

TEST_P(Contract, ZerosAndTinyValuesComeBackAsZeros) {
  for (const Type type : kGroupedTypes) {
    for (const double value : {0.0, -0.0, 1e-45, -1e-39, 1e-37, 9e-16, 2e-15}) {
      const Bytes encoded = codec_.encode(type, DType::F32, repeated(DType::F32, value, kGroup)).value();
      EXPECT_EQ(values_of<float>(codec_.decode(type, encoded, DType::F32)), std::vector<float>(kGroup, 0))
          << value << " as " << type;
    }
  }
  // ggml leaves these codes undefined.
  Bytes expected(18, 0x88);
  expected[0] = expected[1] = 0;
  EXPECT_EQ(codec_.encode(Type::Iq4Nl, DType::F32, repeated(DType::F32, 9e-16, kGroup)), expected);
}

TEST_P(Contract, PadsARowWithItsLastValue) {
  const Bytes source = ggml_tensor("input");
  for (const Rows rows : {Rows{150, 1}, Rows{70, 31}, Rows{45, 33}, Rows{30, 80}, Rows{2, 2100}}) {
    for (const DType dtype : kFloatDTypes) {
      const size_t width = size_of(dtype);
      const size_t padded_values = (rows.values + kGroup - 1) / kGroup * kGroup;
      const Bytes input =
          codec_.convert(DType::F32, slice(source, 0, rows.count * rows.values * sizeof(float)), dtype);
      Bytes padded;
      for (size_t row = 0; row < rows.count; ++row) {
        append(padded, slice(input, row * rows.values * width, rows.values * width));
        const Bytes last = slice(padded, padded.size() - width, width);
        for (size_t i = rows.values; i < padded_values; ++i) {
          append(padded, last);
        }
      }
      for (const Type type : kGroupedTypes) {
        SCOPED_TRACE(testing::Message() << type << ", " << to_string(dtype) << ", rows of " << rows.values);
        const Bytes encoded = codec_.encode(type, dtype, padded).value();
        EXPECT_TRUE(same_bytes(codec_.encode(type, dtype, input, rows), encoded));
        const Bytes decoded = codec_.decode(type, encoded, dtype);
        Bytes expected;
        for (size_t row = 0; row < rows.count; ++row) {
          append(expected, slice(decoded, row * padded_values * width, rows.values * width));
        }
        EXPECT_TRUE(same_bytes(codec_.decode(type, encoded, dtype, rows), expected));
      }
    }
  }
}

TEST_P(Contract, NoValuesNeedNoMemory) {
  const Codec codec(kernels_);
  for (const Type type : kAllTypes) {
    for (const Rows rows : {Rows{0, 32}, Rows{0, 5}, Rows{5, 0}}) {
      EXPECT_TRUE(codec.encode(type, DType::F16, nullptr, rows, nullptr));
      codec.decode(type, nullptr, rows, DType::F16, nullptr);
    }
  }
  EXPECT_TRUE(codec.all_finite(DType::F16, nullptr, 0));
}

TEST_P(Contract, IgnoresAndKeepsTheCallersFloatEnvironment) {
  Bytes input = ggml_tensor("input");
  append(input, repeated(DType::F32, 1e-40, kGroup));
  append(input, repeated(DType::F32, 0, kGroup));
  const Bytes doubles = as(DType::F64, std::vector<double>(kRepeats, 1e-40));
  const auto everything = [&] {
    Bytes all = codec_.convert(DType::F64, doubles, DType::F32);
    append(all, codec_.convert(DType::F16, halves(0xFE55), DType::F32));  // a NaN with a payload
    for (const Type type : kAllTypes) {
      const Bytes encoded = codec_.encode(type, DType::F32, input).value_or(Bytes());
      append(all, encoded);
      append(all, codec_.decode(type, encoded, DType::F64));
    }
    return all;
  };
  const Bytes expected = everything();
  for (const int rounding : {FE_TONEAREST, FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}) {
    std::fesetround(rounding);
    std::feclearexcept(FE_ALL_EXCEPT);
#if defined(__x86_64__)
    // Flushes subnormals, and traps on every exception.
    const unsigned modes =
        (_mm_getcsr() | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON) & ~(_MM_MASK_MASK | _MM_EXCEPT_MASK);
    _mm_setcsr(modes);
#elif defined(__aarch64__)
    // Flushes subnormals, drops the payloads of NaNs, and uses Arm's other format for f16.
    fpu_control_t modes = 0;
    _FPU_GETCW(modes);
    modes |= 7U << 24;
    _FPU_SETCW(modes);
#endif
    const Bytes actual = everything();
    const int flags = std::fetestexcept(FE_ALL_EXCEPT);
    bool modes_kept = std::fegetround() == rounding;
#if defined(__x86_64__)
    modes_kept = modes_kept && _mm_getcsr() == modes;
#elif defined(__aarch64__)
    fpu_control_t modes_after = 0;
    _FPU_GETCW(modes_after);
    modes_kept = modes_kept && modes_after == modes;
    _FPU_SETCW(_FPU_DEFAULT);
#endif
    std::fesetenv(FE_DFL_ENV);
    EXPECT_TRUE(same_bytes(actual, expected)) << rounding;
    EXPECT_EQ(flags, 0);
    EXPECT_TRUE(modes_kept);
  }
}

TEST(Dispatch, TheLibrarysFunctionsGiveGgmlsBytes) {
  const Bytes input = ggml_tensor("input");
  const Rows rows = {.count = 8, .values = 1024};
  Bytes encoded(rows.count * Type(Type::Q5_1).row_bytes(rows.values));
  ASSERT_TRUE(encode(Type::Q5_1, DType::F32, input.data(), rows, encoded.data()));
  EXPECT_TRUE(same_bytes(encoded, ggml_tensor("q5_1")));
  Bytes decoded(input.size());
  decode(Type::Q5_1, encoded.data(), rows, DType::F32, decoded.data());
  EXPECT_TRUE(same_bytes(decoded, ggml_tensor("q5_1.decoded")));
}

TEST(Dispatch, ChoosesTheProcessorsVectorKernels) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) {
    EXPECT_EQ(supported_kernels().back().name, "avx2");
    return;
  }
#elif defined(__aarch64__)
  EXPECT_EQ(supported_kernels().back().name, "neon");
  return;
#endif
  GTEST_SKIP() << "this processor has no vector kernels";
}

}  // namespace
}  // namespace statecache::codec::test
