// The vector encoders, for any instruction set. avx2.cpp shows what an `Isa` supplies.
//
// They take as many groups at a time as a vector has lanes. What is computed once a group (its extremes, its
// scale and two divisions) then costs one vector operation for the whole batch.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <iterator>
#include <limits>

#include "codec/layout.h"
#include "codec/scalar.h"
#include "codec/vector_target.h"

namespace statecache::codec {

// Finds iq4_nl's nearest level without a search. Midpoints between levels are multiples of a half, so the
// position floor(2 * value) + kOffset decides. With this offset, no bucket of 32 positions has more than one
// midpoint past its start.
struct Iq4NlBuckets {
  static constexpr int kOffset = 265;
  static constexpr int kShift = 5;
  static constexpr int kWidth = 1 << kShift;
  static constexpr int kCount = 16;

  int8_t first_code[kCount] = {};
  // The last position in the bucket that has its first code.
  int8_t last_position[kCount] = {};

  constexpr Iq4NlBuckets() {
    for (int bucket = 0; bucket < kCount; ++bucket) {
      last_position[bucket] = kWidth - 1;
      for (size_t above = 1; above < std::size(kIq4NlLevels); ++above) {
        const int midpoint = kIq4NlLevels[above - 1] + kIq4NlLevels[above] + kOffset - bucket * kWidth;
        if (midpoint <= 0) {
          ++first_code[bucket];
        } else if (midpoint < kWidth) {
          last_position[bucket] = static_cast<int8_t>(midpoint - 1);
        }
      }
    }
  }
};

inline constexpr Iq4NlBuckets kIq4NlBuckets;

// Groups of smaller values come back finite from every type in every dtype.
inline constexpr float kAlwaysHeld = 32768;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

STATECACHE_BEGIN_VECTOR_CODE

// Isa::kLanes consecutive groups. The constructor finds their scales, and write() their codes.
template <typename Isa, Quant kType, DType kDType>
class BatchEncoder {
 public:
  static constexpr size_t kGroupBytes = kGroupValues * size_of(kDType);
  static constexpr size_t kInputBytes = Isa::kLanes * kGroupBytes;
  static constexpr size_t kOutputBytes = Isa::kLanes * Layout<kType>::kBytes;

  BatchEncoder() = default;

  explicit BatchEncoder(const std::byte* input) : input_(input) {
    if constexpr (kType == Quant::Q8_0) {
      highest_ = Isa::template find_magnitudes<kDType>(input);
      lowest_ = -highest_;
      scale_ = highest_ / float{L::kTopCode};
    } else {
      Isa::template find_extremes<kDType>(input, lowest_, highest_);
      if constexpr (L::kHasMinimum) {
        lowest_ = with_first_sign(lowest_, lowest_ == 0.0F);
        scale_ = magnitude_of(highest_ - lowest_) / float{L::kTopCode};
      } else if constexpr (kType == Quant::Iq4Nl) {
        const Floats peak = peaks();
        scale_ = magnitude_of(peak) < kIq4NlSmallest ? Floats{} : peak / float{kIq4NlLevels[0]};
      } else {
        scale_ = peaks() / float{-L::kZeroCode};
      }
    }
    inverse_ = inverse_of(scale_);
  }

  // False if there is a NaN.
  bool all_smaller_than(float limit) const {
    return Isa::lanes_of(~((lowest_ > -limit) & (highest_ < limit))) == 0;
  }

  // The values must be finite.
  void write(std::byte* output) const {
    if constexpr (kType == Quant::Iq4Nl) {
      write_iq4_nl(output);
    } else {
      write_linear(output);
    }
  }

 private:
  using L = Layout<kType>;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Codes = typename Isa::Codes;

  static constexpr size_t kParts = kGroupValues / Isa::kLanes;

  static Floats magnitude_of(Floats values) { return Floats(Ints(values) & int{kF32Magnitude}); }

  static Floats inverse_of(Floats scale) {
    const Floats inverse = 1.0F / scale;
    return magnitude_of(inverse) < kInfinity ? inverse : Floats{};
  }

  static Floats load(const std::byte* group, size_t part) {
    return Isa::template load<kDType>(group + part * Isa::kLanes * size_of(kDType));
  }

  static float first_of_magnitude(const std::byte* group, float magnitude) {
    uint32_t equal = 0;
    for (size_t part = 0; part < kParts; ++part) {
      equal |= Isa::lanes_of(magnitude_of(load(group, part)) == magnitude) << (part * Isa::kLanes);
    }
    return read_as_f32<kDType>(group + std::countr_zero(equal) * size_of(kDType));
  }

  // Where a group may hold a value with both signs, the one that comes first counts.
  Floats with_first_sign(Floats values, Ints in_doubt) const {
    for (uint32_t lanes = Isa::lanes_of(in_doubt); lanes != 0; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      values[lane] = first_of_magnitude(input_ + lane * kGroupBytes, magnitude_of(values)[lane]);
    }
    return values;
  }

  Floats peaks() const {
    const Floats either = highest_ > -lowest_ ? highest_ : lowest_;
    const Ints nonzero = either != 0.0F;
    return with_first_sign(nonzero ? either : Floats{}, nonzero & (highest_ == -lowest_));
  }

  static Ints linear_codes(Floats values, float minimum, float inverse) {
    if constexpr (kType == Quant::Q8_0) {
      return Isa::round(values * inverse);
    } else if constexpr (L::kHasMinimum) {
      return Isa::truncate((values - minimum) * inverse + 0.5F);
    } else {
      return Isa::truncate(values * inverse + (L::kZeroCode + 0.5F));
    }
  }

  void write_linear(std::byte* output) const {
    const std::byte* group = input_;
    for (size_t lane = 0; lane < Isa::kLanes; ++lane, group += kGroupBytes) {
      Ints parts[kParts];
      STATECACHE_UNROLL
      for (size_t part = 0; part < kParts; ++part) {
        parts[part] = linear_codes(load(group, part), lowest_[lane], inverse_[lane]);
      }
      const Codes codes = Isa::narrow(parts);
      write_codes(kType == Quant::Q8_0 ? codes : Isa::at_most(codes, L::kTopCode), output + lane * L::kBytes);
    }
    write_headers(scale_, lowest_, output);
  }

  static Codes nearest_iq4_nl_codes(const std::byte* group, float inverse) {
    Ints buckets[kParts];
    Ints positions[kParts];
    STATECACHE_UNROLL
    for (size_t part = 0; part < kParts; ++part) {
      const Ints position = Isa::floor(load(group, part) * (2 * inverse)) + Iq4NlBuckets::kOffset;
      buckets[part] = position >> Iq4NlBuckets::kShift;
      positions[part] = position & (Iq4NlBuckets::kWidth - 1);
    }
    const Codes bucket = Isa::at_most(Isa::narrow(buckets), Iq4NlBuckets::kCount - 1);
    // A comparison that holds gives -1.
    return Isa::look_up(kIq4NlBuckets.first_code, bucket) -
           Codes(Isa::narrow(positions) > Isa::look_up(kIq4NlBuckets.last_position, bucket));
  }

  void write_iq4_nl(std::byte* output) const {
    Floats numerator_terms[kParts][Isa::kLanes];
    Floats denominator_terms[kParts][Isa::kLanes];
    for (size_t lane = 0; lane < Isa::kLanes; ++lane) {
      const std::byte* group = input_ + lane * kGroupBytes;
      const Codes codes = nearest_iq4_nl_codes(group, inverse_[lane]);
      write_codes(codes, output + lane * L::kBytes);
      Floats levels[kParts];
      Isa::widen(Isa::look_up(kIq4NlLevels, codes), levels);
      STATECACHE_UNROLL
      for (size_t part = 0; part < kParts; ++part) {
        const Floats values = load(group, part);
        const Floats weighted_levels = values * values * levels[part];
        numerator_terms[part][lane] = weighted_levels * values;
        denominator_terms[part][lane] = weighted_levels * levels[part];
      }
    }
    Floats numerator{};
    Floats denominator{};
    for (size_t part = 0; part < kParts; ++part) {
      numerator = Isa::add_in_order(numerator, numerator_terms[part]);
      denominator = Isa::add_in_order(denominator, denominator_terms[part]);
    }
    write_headers(scale_ == 0.0F ? Floats{} : numerator / denominator, Floats{}, output);
  }

  static void write_codes(Codes codes, std::byte* group) {
    if constexpr (L::kHasFifthBits) {
      write_unaligned(group + L::kFifthBitsOffset, Isa::pack_fifth_bits(codes));
      codes &= 15;
    }
    if constexpr (kType == Quant::Q8_0) {
      std::memcpy(group + L::kCodesOffset, &codes, sizeof(codes));
    } else {
      Isa::store_nibbles(group + L::kCodesOffset, codes);
    }
  }

  static void write_headers(Floats scale, Floats minimum, std::byte* output) {
    constexpr size_t kHalf = size_of(DType::F16);
    std::byte halves[2 * Isa::kLanes * kHalf];
    Isa::template store<DType::F16>(halves, scale, minimum);
    STATECACHE_UNROLL
    for (size_t lane = 0; lane < Isa::kLanes; ++lane) {
      std::byte* group = output + lane * L::kBytes;
      std::memcpy(group, halves + lane * kHalf, kHalf);
      if constexpr (L::kHasMinimum) {
        std::memcpy(group + L::kMinimumOffset, halves + (Isa::kLanes + lane) * kHalf, kHalf);
      }
    }
  }

  Floats lowest_;
  Floats highest_;
  Floats scale_;
  Floats inverse_;
  const std::byte* input_;
};

STATECACHE_END_VECTOR_CODE

}  // namespace statecache::codec
