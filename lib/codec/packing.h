// Lossless packing of bf16, to three quarters of its size. docs/codecs.md defines the bytes. Thread-safe.
//
// Nearly all exponents of a segment lie within 15 consecutive ones, so each takes four bits. The few others
// are listed apart, and any value can be found without decoding those before it.
#pragma once

#include <cstdint>
#include <optional>

#include "util/bytes.h"

namespace statecache::codec {

// Which code does the work. Both give the same bytes.
enum class Packer : uint8_t { Fastest, Portable };

struct Packed {
  size_t bytes = 0;  // always fewer than the values take
  bool has_non_finite = false;
};

// `output` has as much room as `values`. Nothing if packing would gain too little. Values that change during
// the call spoil only the result.
std::optional<Packed> pack(util::Bytes values, std::byte* output, Packer packer = Packer::Fastest);

// Where the exponents' codes lie in a packed segment of that many values.
struct CodePlane {
  size_t offset = 0;
  size_t bytes = 0;
};
CodePlane code_plane_of(size_t values);

// It borrows the bytes.
class PackedValues {
 public:
  // Nothing unless the bytes are a packed segment of that many values.
  static std::optional<PackedValues> parse(util::Bytes bytes, size_t values);

  // Writes the values [first, first + count) as bf16.
  void unpack(size_t first, size_t count, std::byte* output, Packer packer = Packer::Fastest) const;

 private:
  PackedValues() = default;

  uint32_t escape(size_t place) const;

  uint8_t base_ = 0;
  const std::byte* fractions_ = nullptr;
  const std::byte* codes_ = nullptr;
  util::Bytes escapes_;
};

}  // namespace statecache::codec
