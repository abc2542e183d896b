#include "codec/packing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>
#include <vector>

namespace statecache::codec {
namespace {

using Values = std::vector<uint16_t>;

Values normal_values(size_t count, std::mt19937_64& random, float deviation = 1) {
  std::normal_distribution<float> normal(0, deviation);
  Values values(count);
  for (uint16_t& value : values) {
    value = static_cast<uint16_t>(std::bit_cast<uint32_t>(normal(random)) >> 16U);
  }
  return values;
}

// Empty if it wasn't packed.
std::vector<std::byte> packed_of(const Values& values, Packer packer = Packer::Fastest) {
  std::vector<std::byte> bytes(2 * values.size());
  const auto packed = pack(std::as_bytes(std::span(values)), bytes.data(), packer);
  bytes.resize(packed ? packed->bytes : 0);
  return bytes;
}

Values unpacked_of(util::Bytes bytes, size_t all, size_t first, size_t count, Packer packer) {
  Values values(count);
  PackedValues::parse(bytes, all)
      .value()
      .unpack(first, count, reinterpret_cast<std::byte*>(values.data()), packer);
  return values;
}

void expect_round_trip(const Values& values, std::mt19937_64& random) {
  const std::vector<std::byte> bytes = packed_of(values);
  ASSERT_FALSE(bytes.empty());
  EXPECT_LT(bytes.size(), 2 * values.size());
  EXPECT_EQ(bytes, packed_of(values, Packer::Portable));
  for (const Packer packer : {Packer::Fastest, Packer::Portable}) {
    EXPECT_EQ(unpacked_of(bytes, values.size(), 0, values.size(), packer), values);
    const size_t first = random() % values.size();
    const size_t count = 1 + random() % (values.size() - first);
    EXPECT_EQ(unpacked_of(bytes, values.size(), first, count, packer),
              Values(values.data() + first, values.data() + first + count));
  }
}

TEST(Packing, KeepsEveryBitPattern) {
  std::mt19937_64 random(1);
  for (uint32_t first = 0; first < 65536; first += 128) {
    Values values = normal_values(4096, random);
    for (uint32_t i = 0; i < 128; ++i) {
      values[32 * i + random() % 32] = static_cast<uint16_t>(first + i);
    }
    expect_round_trip(values, random);
  }
}

TEST(Packing, TakesAnyCountAndAnyScale) {
  std::mt19937_64 random(2);
  for (size_t count = 256; count < 400; ++count) {
    const float deviation = std::ldexp(1.0F, static_cast<int>(random() % 256) - 131);
    expect_round_trip(normal_values(count, random, deviation), random);
  }
  expect_round_trip(Values(1000), random);
}

TEST(Packing, TakesThreeQuartersOfNormalValues) {
  std::mt19937_64 random(3);
  EXPECT_LT(packed_of(normal_values(65536, random)).size(), 2 * 65536 * 0.755);
}

TEST(Packing, LeavesAloneWhatWouldNotShrink) {
  std::mt19937_64 random(4);
  Values noise(4096);
  std::ranges::generate(noise, [&] { return static_cast<uint16_t>(random()); });
  for (const Packer packer : {Packer::Fastest, Packer::Portable}) {
    EXPECT_TRUE(packed_of(noise, packer).empty());
    EXPECT_TRUE(packed_of(Values(4096, 0x7FC0), packer).empty());
    EXPECT_TRUE(packed_of(normal_values(255, random), packer).empty());
  }
}

TEST(Packing, TellsOfNanAndInfinity) {
  std::mt19937_64 random(5);
  for (const auto& [special, is_finite] :
       {std::pair(0x7F7F, true), std::pair(0x7F80, false), std::pair(0xFFC1, false)}) {
    Values values = normal_values(300, random, 1e37F);
    values.back() = static_cast<uint16_t>(special);
    std::vector<std::byte> bytes(600);
    EXPECT_EQ(pack(std::as_bytes(std::span(values)), bytes.data()).value().has_non_finite, !is_finite);
  }
}

TEST(Packing, HasTheDocumentedLayout) {
  Values values(256, 0x3F80);  // 1
  values[1] = 0xC003;          // negative, one exponent higher, and a mantissa of 3
  values[17] = 0;
  values[40] = 0x7FC0;
  const std::vector<std::byte> bytes = packed_of(values);
  const auto at = [&](size_t place) { return std::to_integer<int>(bytes.at(place)); };
  ASSERT_EQ(bytes.size(), 4 + 256 + 128 + 4);
  const int base = at(0);
  EXPECT_EQ(std::tuple(at(1), at(2), at(3)), std::tuple(1, 0, 0));
  EXPECT_EQ(std::tuple(at(4), at(5), at(44)), std::tuple(0, 3 << 1 | 1, 0x40 << 1));
  EXPECT_EQ(std::tuple(at(260), at(261)), std::tuple((127 - base) * 17, 128 - base));
  EXPECT_EQ(std::tuple(at(388), at(389), at(390), at(391)), std::tuple(255, 40, 0, 0));
}

TEST(Packing, RefusesMalformedBytes) {
  Values values(256, 0x3F80);
  values[3] = values[9] = 0x7FC0;
  const std::vector<std::byte> whole = packed_of(values);
  const auto parses_with = [&](size_t place, int byte) {
    std::vector<std::byte> bytes = whole;
    bytes.at(place) = static_cast<std::byte>(byte);
    return PackedValues::parse(bytes, 256).has_value();
  };
  EXPECT_TRUE(parses_with(4, 0));
  EXPECT_FALSE(parses_with(0, 250));  // the base
  EXPECT_FALSE(parses_with(1, 3));    // the number of escapes
  EXPECT_FALSE(parses_with(389, 9));  // escapes that don't rise
  EXPECT_FALSE(parses_with(394, 1));  // one beyond the values
  EXPECT_FALSE(PackedValues::parse(whole, 288));
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_FALSE(PackedValues::parse(std::span(whole).first(size), 256));
  }
}

}  // namespace
}  // namespace statecache::codec
