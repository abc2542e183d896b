// Byte buffers and conversions for the codec tests.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <optional>
#include <vector>

#include "codec/kernels.h"
#include "codec/rows.h"

namespace statecache::codec::test {

using Bytes = std::vector<uint8_t>;
using Type = CacheQuantType;

inline constexpr size_t kGroup = 32;
inline constexpr DType kFloatDTypes[] = {DType::F64, DType::F32, DType::F16, DType::BF16};
inline constexpr Type kGroupedTypes[] = {Type::Q8_0, Type::Q5_1, Type::Q5_0,
                                         Type::Q4_1, Type::Q4_0, Type::Iq4Nl};
inline constexpr Type kAllTypes[] = {Type::F32,  Type::F16,  Type::BF16, Type::Q8_0, Type::Q5_1,
                                     Type::Q5_0, Type::Q4_1, Type::Q4_0, Type::Iq4Nl};

template <typename T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto* start = reinterpret_cast<const uint8_t*>(values.data());
  return {start, start + values.size() * sizeof(T)};
}

template <typename T>
std::vector<T> values_of(const Bytes& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

inline Bytes slice(const Bytes& bytes, size_t start, size_t size) {
  return {bytes.data() + start, bytes.data() + start + size};
}

inline void append(Bytes& bytes, const Bytes& more) {
  bytes.insert(bytes.end(), more.begin(), more.end());
}

inline testing::AssertionResult same_bytes(const std::optional<Bytes>& actual,
                                           const std::optional<Bytes>& expected) {
  if (actual == expected) {
    return testing::AssertionSuccess();
  }
  if (!actual || !expected || actual->size() != expected->size()) {
    return testing::AssertionFailure() << "one was refused, or the sizes differ";
  }
  size_t i = 0;
  while ((*actual)[i] == (*expected)[i]) {
    ++i;
  }
  return testing::AssertionFailure() << "byte " << i << " is " << +(*actual)[i] << ", not "
                                     << +(*expected)[i];
}

// A Codec that sizes its own output. A Rows with no values means one row of the whole input.
class ByteCodec {
 public:
  explicit ByteCodec(const KernelSet& kernels) : codec_(kernels) {}

  std::optional<Bytes> encode(Type type, DType dtype, const Bytes& input, Rows rows = {}) const {
    rows = rows.values > 0 ? rows : Rows{1, input.size() / size_of(dtype)};
    Bytes output(rows.count * type.row_bytes(rows.values));
    return codec_.encode(type, dtype, input.data(), rows, output.data()) ? std::optional(output)
                                                                         : std::nullopt;
  }

  Bytes decode(Type type, const Bytes& input, DType dtype, Rows rows = {}) const {
    rows = rows.values > 0 ? rows : Rows{1, input.size() / type.group_bytes() * type.group_values()};
    Bytes output(rows.count * rows.values * size_of(dtype));
    codec_.decode(type, input.data(), rows, dtype, output.data());
    return output;
  }

  Bytes convert(DType from, const Bytes& input, DType to) const {
    const size_t count = input.size() / size_of(from);
    Bytes output(count * size_of(to));
    codec_.convert(from, input.data(), count, to, output.data());
    return output;
  }

  bool fits(DType from, const Bytes& input, DType to) const {
    const size_t count = input.size() / size_of(from);
    Bytes output(count * size_of(to));
    return codec_.convert(from, input.data(), count, to, output.data());
  }

  bool all_finite(DType dtype, const Bytes& input) const {
    return codec_.all_finite(dtype, input.data(), input.size() / size_of(dtype));
  }

 private:
  Codec codec_;
};

inline ByteCodec reference() {
  return ByteCodec(reference_kernels());
}

inline Bytes as(DType dtype, const std::vector<double>& values) {
  return reference().convert(DType::F64, bytes_of(values), dtype);
}

// The parameter is an index into supported_kernels().
class KernelTest : public testing::TestWithParam<size_t> {
 public:
  static std::string name(const testing::TestParamInfo<size_t>& info) {
    return std::string(supported_kernels()[info.param].name);
  }

 protected:
  const KernelSet& kernels_ = supported_kernels()[GetParam()];
  const ByteCodec codec_{kernels_};
};

}  // namespace statecache::codec::test
