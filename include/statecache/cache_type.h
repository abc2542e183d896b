// What a tensor is stored as. Plain values, safe to share between threads.
#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <string_view>

#include "statecache/error.h"

namespace statecache {

// One of ggml's nine cache types, with the bytes of its reference quantizers. The default is F16.
class CacheQuantType {
 public:
  // Widest first. Disk and wire carry these numbers.
  enum Value : uint8_t { F32, F16, BF16, Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, Iq4Nl };
  static constexpr uint8_t kCount = 9;

  constexpr CacheQuantType() = default;
  constexpr CacheQuantType(Value value) : value_(value) {}
  constexpr operator Value() const { return value_; }

  static Result<CacheQuantType> from_u8(uint8_t number);
  // Takes the printed names ("iq4_nl") and the variant names ("Iq4Nl"), in any letter case.
  static Result<CacheQuantType> parse(std::string_view name);

  constexpr uint8_t to_u8() const { return value_; }
  constexpr CacheQuantType next() const { return static_cast<Value>((value_ + 1) % kCount); }
  constexpr CacheQuantType prev() const { return static_cast<Value>((value_ + kCount - 1) % kCount); }

  // The three float types store each value alone; the others store groups of 32.
  constexpr uint32_t group_values() const { return value_ <= BF16 ? 1 : 32; }
  constexpr uint32_t group_bytes() const {
    constexpr uint8_t kBytes[kCount] = {4, 2, 2, 34, 24, 22, 20, 18, 18};
    return kBytes[value_];
  }
  // The bytes of one row, padded to whole groups.
  constexpr uint64_t row_bytes(uint64_t values) const {
    return (values + group_values() - 1) / group_values() * group_bytes();
  }

 private:
  Value value_ = F16;
};

std::string_view to_string(CacheQuantType type);
std::ostream& operator<<(std::ostream& stream, CacheQuantType type);
std::ostream& operator<<(std::ostream& stream, CacheQuantType::Value type);

enum class KvStorage : uint8_t {
  Exact,  // the bytes as given
  F16,    // rounded to f32 and then to binary16, overflow to infinity included
};

std::string_view to_string(KvStorage storage);
std::ostream& operator<<(std::ostream& stream, KvStorage storage);
Result<KvStorage> parse_kv_storage(std::string_view name);

// What was done to a segment's values before they were quantized. docs/codecs.md defines it.
enum class Transform : uint8_t {
  None,
  Rotated,   // a Hadamard rotation of each group
  Centered,  // each channel's mean taken out, then that rotation
};

std::string_view to_string(Transform transform);

// What one tensor is stored as, once all of a manifest's rules are applied.
struct TensorStorage {
  std::optional<CacheQuantType> type;  // nothing: exact. Under max_error, the smallest that may be chosen
  // Set for KvStorage::F16, where a finite value may become infinite. Under a CacheQuantType such a
  // segment is stored exact.
  bool allows_overflow = false;
  bool transform = false;  // only for a type with groups
  double max_error = 0;    // the bound on each segment's relative RMS error; 0 for none

  bool operator==(const TensorStorage&) const = default;
};

}  // namespace statecache

template <>
struct std::hash<statecache::CacheQuantType> {
  size_t operator()(statecache::CacheQuantType type) const noexcept { return type.to_u8(); }
};
