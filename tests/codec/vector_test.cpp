// Compares each vector kernel set with the reference, on seeded values that lie where kernels go wrong.
#include <cmath>
#include <random>

#include "codec/layout.h"
#include "codec/support.h"

namespace statecache::codec::test {
namespace {

using Group = std::vector<double>;

class Generator {
 public:
  Bytes bytes(size_t count) {
    Bytes result(count);
    for (uint8_t& byte : result) {
      byte = static_cast<uint8_t>(random_());
    }
    return result;
  }

  Group group() {
    switch (below(8)) {
      case 0:
        return gaussian(std::ldexp(1, below(290) - 155), 0);
      case 1:
        return gaussian(std::ldexp(1, below(50) - 28), 0);
      case 2:
        return gaussian(1, sign() * below(10));
      case 3:
        return drawn_from({0.0, -0.0, sign() * below(3), sign() * 0x1p-24 * below(2)});
      case 4:
        return drawn_from({1.5, -1.5, 0.25, sign(), 0x1p-149});
      case 5:
        return near_f16_overflow();
      default:
        return near_ties();
    }
  }

  int below(int limit) { return static_cast<int>(random_() % limit); }

 private:
  double sign() { return below(2) == 0 ? 1 : -1; }

  Group gaussian(double deviation, double mean) {
    std::normal_distribution<double> distribution(mean, deviation);
    Group values(kGroup);
    for (double& value : values) {
      value = distribution(random_);
    }
    return values;
  }

  Group drawn_from(const std::vector<double>& choices) {
    Group values(kGroup);
    const int used = 1 + below(static_cast<int>(choices.size()));
    for (double& value : values) {
      value = choices[below(used)];
    }
    return values;
  }

  Group near_f16_overflow() {
    Group values = gaussian(8000, 0);
    const double edges[] = {65504, 65472, 65280, 32768, 32752};
    values[below(kGroup)] = sign() * edges[below(5)];
    values[below(kGroup)] = sign() * edges[below(5)];
    return values;
  }

  // Halves of some type's step, and their neighbours in f32.
  Group near_ties() {
    const std::pair<int, int> ranges[] = {{-127, 127}, {-16, 16}, {-8, 8}, {0, 31}, {0, 15}};
    const auto [low, high] = ranges[below(5)];
    const double step = sign() * std::ldexp(below(4) == 0 ? 1.1 : 1, below(12) - 8);
    Group values(kGroup);
    for (double& value : values) {
      const float tie = static_cast<float>(step * (low + 0.5 * (1 + below(2 * (high - low) - 1))));
      value = below(2) == 0 ? tie : std::nextafter(tie, static_cast<float>(sign() * 1e9));
    }
    values[below(kGroup)] = low * step;
    values[below(kGroup)] = high * step;
    return values;
  }

  std::mt19937 random_{1};
};

// Every f16 or bf16. For the wider dtypes, every pattern of the top 16 bits over endings next to a tie.
Bytes bit_patterns(DType dtype, Generator& generator) {
  constexpr uint32_t kEndings[] = {0,      1,      0x0FFF, 0x1000, 0x1001, 0x3000,
                                   0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000, 0xFFFF};
  Bytes patterns(size_of(dtype) << 16);
  for (uint64_t top = 0; top <= 0xFFFF; ++top) {
    uint64_t bits = top;
    if (size_of(dtype) >= 4) {
      bits = bits << 16 | kEndings[generator.below(std::size(kEndings))];
    }
    if (size_of(dtype) == 8) {
      bits = bits << 32 | uint64_t(generator.below(16)) << 28 | generator.below(2);
    }
    std::memcpy(&patterns[top * size_of(dtype)], &bits, size_of(dtype));
  }
  return patterns;
}

class Vector : public KernelTest {
 protected:
  Generator generator_;
};
INSTANTIATE_TEST_SUITE_P(Kernels, Vector, testing::Range<size_t>(1, supported_kernels().size()),
                         KernelTest::name);
// Dispatch.ChoosesTheProcessorsVectorKernels reports a processor without vector kernels.
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Vector);

TEST_P(Vector, EncodesAndRefusesAsTheReferenceDoes) {
  constexpr size_t kGroups = 2000;
  std::vector<Group> groups(kGroups);
  for (Group& group : groups) {
    group = generator_.group();
  }
  for (const DType dtype : kFloatDTypes) {
    std::vector<Bytes> inputs;
    for (const Group& group : groups) {
      inputs.push_back(as(dtype, group));
    }
    for (const Type type : kGroupedTypes) {
      SCOPED_TRACE(testing::Message() << type << " from " << to_string(dtype));
      // One refusal hides all the output, so each group is tried alone, and then those that were held
      // together.
      Bytes held;
      Bytes expected;
      size_t refused = 0;
      for (const Bytes& input : inputs) {
        const std::optional<Bytes> encoded = reference().encode(type, dtype, input);
        ASSERT_TRUE(same_bytes(codec_.encode(type, dtype, input), encoded))
            << "group " << &input - inputs.data();
        if (encoded) {
          append(held, input);
          append(expected, *encoded);
        } else {
          ++refused;
        }
      }
      EXPECT_TRUE(same_bytes(codec_.encode(type, dtype, held), expected));
      EXPECT_GT(refused, 0);
      EXPECT_LT(refused, kGroups / 4);
    }
  }
}

TEST_P(Vector, ChoosesEveryIq4NlLevelAsTheReferenceDoes) {
  std::vector<double> values;
  for (int halves = -254; halves <= 254; ++halves) {
    const float value = static_cast<float>(halves) / 2;
    const size_t start = values.size();
    values.insert(values.end(),
                  {kIq4NlLevels[0], value, std::nextafter(value, 0.0F), std::nextafter(value, value * 2)});
    values.resize(start + kGroup);
  }
  const Bytes input = as(DType::F32, values);
  EXPECT_TRUE(same_bytes(codec_.encode(Type::Iq4Nl, DType::F32, input),
                         reference().encode(Type::Iq4Nl, DType::F32, input).value()));
}

TEST_P(Vector, DecodesAnyBytesAsTheReferenceDoes) {
  constexpr uint16_t kOddHalves[] = {0,      0x8000, 1,      0x83FF, 0x7BFF, 0xFBFF,
                                     0x7C00, 0xFC00, 0x7C01, 0xFE55, 0x7FFF};
  for (const Type type : kGroupedTypes) {
    Bytes input = generator_.bytes(1000 * type.group_bytes());
    size_t offset = 0;
    for (const uint16_t scale : kOddHalves) {
      for (const uint16_t minimum : kOddHalves) {
        const uint16_t header[] = {scale, minimum};
        std::memcpy(&input[offset], header, sizeof(header));
        offset += type.group_bytes();
      }
    }
    for (const DType dtype : kFloatDTypes) {
      EXPECT_TRUE(same_bytes(codec_.decode(type, input, dtype), reference().decode(type, input, dtype)))
          << type << " to " << to_string(dtype);
    }
  }
}

TEST_P(Vector, ConvertsAsTheReferenceDoes) {
  for (const DType from : kFloatDTypes) {
    const Bytes input = bit_patterns(from, generator_);
    for (const DType to : kFloatDTypes) {
      SCOPED_TRACE(testing::Message() << to_string(from) << " to " << to_string(to));
      EXPECT_TRUE(same_bytes(codec_.convert(from, input, to), reference().convert(from, input, to)));
      const size_t step = kGroup * size_of(from);
      for (size_t start = 0; start < input.size(); start += step) {
        const Bytes piece = slice(input, start, step);
        ASSERT_EQ(codec_.fits(from, piece, to), reference().fits(from, piece, to)) << "at byte " << start;
      }
    }
  }
}

// A copy at an odd address. It ends where its allocation does, so a sanitizer sees a read past it.
Bytes shifted(const Bytes& bytes, size_t shift) {
  Bytes result(shift + bytes.size());
  std::memcpy(result.data() + shift, bytes.data(), bytes.size());
  return result;
}

// Checks what `write` puts at an odd address, and that it leaves the bytes on both sides alone.
template <typename Write>
testing::AssertionResult writes_only(const Bytes& expected, size_t shift, Write write) {
  Bytes actual(shift + expected.size() + 64, 0xA5);
  Bytes framed = actual;
  std::memcpy(framed.data() + shift, expected.data(), expected.size());
  write(actual.data() + shift);
  return same_bytes(actual, framed);
}

TEST_P(Vector, TakesAnyShapeAtAnyAlignment) {
  const Codec codec(kernels_);
  std::vector<Rows> shapes = {{1, 1}, {3, 7}, {9, 31}, {5, 33}, {23, 80}, {1, 2081}};
  for (size_t groups = 1; groups <= 17; ++groups) {
    shapes.push_back({groups, kGroup});
  }
  for (const Rows rows : shapes) {
    std::vector<double> values(rows.count * rows.values);
    for (double& value : values) {
      value = generator_.below(20000) / 997.0 - 10;
    }
    for (const DType dtype : kFloatDTypes) {
      const Bytes input = as(dtype, values);
      for (const Type type : kAllTypes) {
        SCOPED_TRACE(testing::Message()
                     << type << ", " << to_string(dtype) << ", " << rows.count << " x " << rows.values);
        const size_t in = 1 + generator_.below(31);
        const size_t out = 1 + generator_.below(31);
        const Bytes encoded = reference().encode(type, dtype, input, rows).value();
        ASSERT_TRUE(writes_only(encoded, out, [&](void* output) {
          EXPECT_TRUE(codec.encode(type, dtype, shifted(input, in).data() + in, rows, output));
        }));
        ASSERT_TRUE(writes_only(reference().decode(type, encoded, dtype, rows), out, [&](void* output) {
          codec.decode(type, shifted(encoded, in).data() + in, rows, dtype, output);
        }));
        ASSERT_TRUE(codec.all_finite(dtype, shifted(input, in).data() + in, values.size()));
      }
    }
  }
}

}  // namespace
}  // namespace statecache::codec::test
