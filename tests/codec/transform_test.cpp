// The transform, and the choice of a type under max_error.
#include "codec/transform.h"

#include <cmath>
#include <random>

#include "codec/segment_codec.h"
#include "codec/support.h"

namespace statecache::codec::test {
namespace {

// Gaussian, with an offset on every seventh channel, as keys have.
std::vector<double> keys(Rows rows, double offset, double scale = 1) {
  std::mt19937 random(1);
  std::normal_distribution<double> gaussian;
  std::vector<double> values(rows.count * rows.values);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = scale * (gaussian(random) + (i % rows.values % 7 == 0 ? offset : 0));
  }
  return values;
}

struct Stored {
  Encoded encoded;
  std::vector<double> values;
  double error = 0;
};

Stored store(const TensorStorage& storage, DType dtype, const std::vector<double>& values, Rows rows) {
  const Bytes input = as(dtype, values);
  Bytes bytes(most_encoded_bytes(storage, dtype, rows));
  Stored stored{encode_segment(storage, dtype, input.data(), rows, bytes.data())};
  EXPECT_LE(stored.encoded.bytes, bytes.size());
  Bytes output = input;
  if (stored.encoded.type) {
    decode_segment(stored.encoded, bytes.data(), rows, dtype, output.data());
  }
  stored.values = values_of<double>(reference().convert(dtype, output, DType::F64));
  const auto given = values_of<double>(reference().convert(dtype, input, DType::F64));
  double signal = 0;
  for (size_t i = 0; i < given.size(); ++i) {
    signal += given[i] * given[i];
    stored.error += std::pow(given[i] - stored.values[i], 2);
  }
  stored.error = std::sqrt(stored.error / signal);
  return stored;
}

constexpr TensorStorage kTransformed{.type = Type::Q4_0, .transform = true};

TEST(Transforms, EveryKernelSetGivesTheReferenceBytes) {
  for (const size_t width : {1, 33, 64, 1100}) {
    for (const DType dtype : kFloatDTypes) {
      const Rows rows{16, width};
      const Bytes input = as(dtype, keys(rows, 20));
      const auto means = ChannelTransform::fit(dtype, input.data(), rows);
      ASSERT_EQ(means.size(), 2 * width);
      for (const Type type : kGroupedTypes) {
        const auto round_trip = [&](const KernelSet& kernels) {
          const ChannelTransform transform(width, means, kernels);
          Bytes stored(rows.count * type.row_bytes(width));
          Bytes output(input.size());
          EXPECT_TRUE(transform.encode(type, dtype, input.data(), rows.count, stored.data()));
          transform.decode(type, stored.data(), rows.count, dtype, output.data());
          append(stored, output);
          return stored;
        };
        EXPECT_TRUE(same_bytes(round_trip(supported_kernels().back()), round_trip(reference_kernels())));
      }
    }
  }
}

TEST(Transforms, TameChannelsWithAnOffset) {
  const Rows rows{64, 100};
  const Stored stored = store(kTransformed, DType::F16, keys(rows, 20), rows);
  EXPECT_EQ(stored.encoded.transform, Transform::Centered);
  EXPECT_NEAR(stored.encoded.error.value_or(0), stored.error, 1e-9);
  EXPECT_LT(stored.error * 4, store({Type::Q4_0}, DType::F16, keys(rows, 20), rows).error);
}

TEST(Transforms, KeepNoMeansThatDoNotPay) {
  for (const auto& [count, offset] : {std::pair<size_t, double>{1, 20}, {15, 20}, {64, 0}}) {
    const Encoded encoded = store(kTransformed, DType::F32, keys({count, 64}, offset), {count, 64}).encoded;
    EXPECT_EQ(encoded.transform, Transform::Rotated);
    EXPECT_EQ(encoded.bytes, count * 36);
  }
}

TEST(Transforms, KeepEqualValuesAndStayFinite) {
  const Rows rows{32, 40};
  for (const double value : {0.0, -3.5}) {
    const std::vector<double> equal(rows.count * rows.values, value);
    const Stored stored = store(kTransformed, DType::F16, equal, rows);
    EXPECT_TRUE(stored.encoded.type);
    EXPECT_EQ(stored.values, equal);
  }
  for (const auto& [dtype, largest] : {std::pair{DType::F16, 65504.0}, {DType::F32, 3.4e38}}) {
    std::vector<double> values = keys(rows, 0);
    for (double& value : values) {
      value = std::copysign(largest, value);
    }
    for (const double value : store(kTransformed, dtype, values, rows).values) {
      ASSERT_TRUE(std::isfinite(value));
    }
    values[5] = NAN;
    EXPECT_FALSE(store(kTransformed, dtype, values, rows).encoded.type);
  }
}

TEST(MaxError, PicksTheSmallestTypeWithinTheBound) {
  const Rows rows{40, 256};
  const std::pair<double, std::optional<Type>> cases[] = {{0.1, Type::Q4_0},  {0.05, Type::Q5_0},
                                                          {0.04, Type::Q5_1}, {0.01, Type::Q8_0},
                                                          {0.001, Type::F16}, {1e-6, std::nullopt}};
  for (const auto& [bound, type] : cases) {
    for (const bool transform : {false, true}) {
      const Stored stored = store({Type::Q4_0, false, transform, bound}, DType::F32, keys(rows, 0), rows);
      EXPECT_EQ(stored.encoded.type, type) << bound;
      EXPECT_LE(stored.error, bound);
    }
  }
  EXPECT_EQ(store({Type::Q8_0, false, false, 0.1}, DType::F32, keys(rows, 0), rows).encoded.type, Type::Q8_0);
}

TEST(MaxError, IsExactWhereNoTypeIsSmallerOrHoldsTheValues) {
  const TensorStorage bounded{.type = Type::Q4_0, .max_error = 0.2};
  EXPECT_FALSE(store(bounded, DType::F16, keys({8, 3}, 0), {8, 3}).encoded.type);
  EXPECT_FALSE(store(bounded, DType::F64, keys({8, 32}, 0, 1e-200), {8, 32}).encoded.type);
}

}  // namespace
}  // namespace statecache::codec::test
