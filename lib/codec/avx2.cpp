// The primitives of the vector kernels on AVX2 and F16C. Another instruction set needs a file like this one
// and a line in kernels.cpp.
#if defined(__x86_64__)

#define STATECACHE_VECTOR_TARGET "avx2,f16c"

#include <immintrin.h>

#include "codec/vector_kernels.h"

namespace statecache::codec {
namespace {

STATECACHE_BEGIN_VECTOR_CODE

class Avx2 {
 public:
  static constexpr size_t kLanes = 8;
  static constexpr size_t kParts = kGroupValues / kLanes;

  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using Words = uint64_t __attribute__((vector_size(32)));
  // One byte for each value of a group.
  using Codes = int8_t __attribute__((vector_size(kGroupValues)));

  // As read_as_f32.
  template <DType kDType>
  static Floats load(const std::byte* from) {
    if constexpr (kDType == DType::F64) {
      return _mm256_set_m128(_mm256_cvtpd_ps(__m256d(load256(from + 32))),
                             _mm256_cvtpd_ps(__m256d(load256(from))));
    } else if constexpr (kDType == DType::F32) {
      return Floats(load256(from));
    } else if constexpr (kDType == DType::F16) {
      return _mm256_cvtph_ps(load128(from));
    } else {
      const __m256i to_high_halves =
          _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                           -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
      return Floats(_mm256_shuffle_epi8(load_twice(from), to_high_halves));
    }
  }

  // As write_from_f32.
  template <DType kDType>
  static void store(std::byte* to, Floats first, Floats second) {
    if constexpr (kDType == DType::F64) {
      store_f64(to, first);
      store_f64(to + 64, second);
    } else if constexpr (kDType == DType::F32) {
      store256(to, __m256i(first));
      store256(to + 32, __m256i(second));
    } else if constexpr (kDType == DType::F16) {
      store128(to, _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
      store128(to + 16, _mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT));
    } else {
      store256(to, to_bf16(first, second));
    }
  }

  static Floats broadcast_f16(const std::byte* from) {
    return _mm256_cvtph_ps(_mm_set1_epi16(read_unaligned<int16_t>(from)));
  }

  // Bit i is set if a comparison held in lane i.
  static uint32_t lanes_of(Ints comparison) { return _mm256_movemask_ps(Floats(comparison)); }

  static Ints truncate(Floats values) { return Ints(_mm256_cvttps_epi32(values)); }
  static Ints floor(Floats values) { return truncate(_mm256_floor_ps(values)); }

  // Halves go away from zero, for magnitudes below 2^22. There a half's last bit is clear, so setting that
  // bit moves a half outwards, and moves nothing else as far as a half.
  static Ints round(Floats values) { return Ints(_mm256_cvtps_epi32(Floats(Ints(values) | 1))); }

  // Lane i gets the extremes of group i. A NaN lies beyond the infinity of its sign.
  template <DType kDType>
  static void find_extremes(const std::byte* groups, Floats& lowest, Floats& highest) {
    BitsOf<kDType> lows[kLanes];
    BitsOf<kDType> highs[kLanes];
    STATECACHE_UNROLL
    for (size_t lane = 0; lane < kLanes; ++lane) {
      lows[lane] = highs[lane] = flip_negatives(load_bits<kDType>(groups, lane, 0));
      STATECACHE_UNROLL
      for (size_t part = 1; part < kBitsParts<kDType>; ++part) {
        const auto keys = flip_negatives(load_bits<kDType>(groups, lane, part));
        lows[lane] = pick<End::Low>(lows[lane], keys);
        highs[lane] = pick<End::High>(highs[lane], keys);
      }
    }
    lowest = to_floats<kDType>(flip_negatives(reduce<End::Low>(lows)));
    highest = to_floats<kDType>(flip_negatives(reduce<End::High>(highs)));
  }

  // Lane i gets the greatest magnitude in group i, or NaN if it has one.
  template <DType kDType>
  static Floats find_magnitudes(const std::byte* groups) {
    BitsOf<kDType> highs[kLanes];
    STATECACHE_UNROLL
    for (size_t lane = 0; lane < kLanes; ++lane) {
      highs[lane] = clear_signs(load_bits<kDType>(groups, lane, 0));
      STATECACHE_UNROLL
      for (size_t part = 1; part < kBitsParts<kDType>; ++part) {
        highs[lane] = pick<End::High>(highs[lane], clear_signs(load_bits<kDType>(groups, lane, part)));
      }
    }
    return to_floats<kDType>(reduce<End::High>(highs));
  }

  // Adds the elements of terms[i] to lane i, one at a time from the first.
  static Floats add_in_order(Floats sums, const Floats (&terms)[kLanes]) {
    STATECACHE_UNROLL
    for (size_t half = 0; half < 2; ++half) {
      __m256 rows[4];
      STATECACHE_UNROLL
      for (size_t i = 0; i < 4; ++i) {
        rows[i] = _mm256_loadu2_m128(reinterpret_cast<const float*>(&terms[i + 4]) + 4 * half,
                                     reinterpret_cast<const float*>(&terms[i]) + 4 * half);
      }
      const __m256 low01 = _mm256_unpacklo_ps(rows[0], rows[1]);
      const __m256 low23 = _mm256_unpacklo_ps(rows[2], rows[3]);
      const __m256 high01 = _mm256_unpackhi_ps(rows[0], rows[1]);
      const __m256 high23 = _mm256_unpackhi_ps(rows[2], rows[3]);
      sums += _mm256_shuffle_ps(low01, low23, 0x44);
      sums += _mm256_shuffle_ps(low01, low23, 0xEE);
      sums += _mm256_shuffle_ps(high01, high23, 0x44);
      sums += _mm256_shuffle_ps(high01, high23, 0xEE);
    }
    return sums;
  }

  static Codes narrow(const Ints (&parts)[kParts]) {
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(parts[0]), __m256i(parts[1])),
                                             _mm256_packs_epi32(__m256i(parts[2]), __m256i(parts[3])));
    return Codes(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }

  static Codes at_most(Codes codes, int8_t top) {
    return Codes(_mm256_min_epi8(__m256i(codes), _mm256_set1_epi8(top)));
  }

  static void widen(Codes codes, Floats (&parts)[kParts]) {
    const __m128i low = _mm256_castsi256_si128(__m256i(codes));
    const __m128i high = _mm256_extracti128_si256(__m256i(codes), 1);
    parts[0] = widen_eight(low);
    parts[1] = widen_eight(_mm_unpackhi_epi64(low, low));
    parts[2] = widen_eight(high);
    parts[3] = widen_eight(_mm_unpackhi_epi64(high, high));
  }

  static void widen(const std::byte* codes, Floats (&parts)[kParts]) {
    STATECACHE_UNROLL
    for (size_t part = 0; part < kParts; ++part) {
      parts[part] = widen_eight(_mm_cvtsi64_si128(read_unaligned<int64_t>(codes + part * kLanes)));
    }
  }

  static Codes look_up(const int8_t (&table)[16], Codes indexes) {
    return Codes(_mm256_shuffle_epi8(load_twice(table), __m256i(indexes)));
  }

  // The codes are below 16.
  static void store_nibbles(std::byte* to, Codes codes) {
    const __m128i high = _mm_slli_epi16(_mm256_extracti128_si256(__m256i(codes), 1), 4);
    store128(to, _mm256_castsi256_si128(__m256i(codes)) | high);
  }

  static Codes load_nibbles(const std::byte* from) {
    return Codes(Words(load_twice(from)) >> Words{0, 0, 4, 4}) & 15;
  }

  static uint32_t pack_fifth_bits(Codes codes) {
    return _mm256_movemask_epi8(_mm256_slli_epi16(__m256i(codes), 3));
  }

  // Each code is 0 or 16.
  static Codes unpack_fifth_bits(uint32_t bits) {
    constexpr uint64_t kEachByte = 0x0101'0101'0101'0101;
    const auto source_bytes = __m256i(Words{0, kEachByte, 2 * kEachByte, 3 * kEachByte});
    const auto own_bit = Codes(Words{} + 0x8040'2010'0804'0201);
    const auto bytes = Codes(_mm256_shuffle_epi8(_mm256_set1_epi32(static_cast<int>(bits)), source_bytes));
    return Codes((bytes & own_bit) == own_bit) & 16;
  }

 private:
  using Shorts = int16_t __attribute__((vector_size(32)));
  using Bits = uint32_t __attribute__((vector_size(32)));

  enum class End { Low, High };

  static __m128i load128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i_u*>(from)); }
  static __m256i load256(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i_u*>(from)); }
  static __m256i load_twice(const void* from) { return _mm256_broadcastsi128_si256(load128(from)); }
  static void store128(void* to, __m128i bits) { _mm_storeu_si128(static_cast<__m128i_u*>(to), bits); }
  static void store256(void* to, __m256i bits) { _mm256_storeu_si256(static_cast<__m256i_u*>(to), bits); }

  static void store_f64(std::byte* to, Floats values) {
    store256(to, __m256i(_mm256_cvtps_pd(_mm256_castps256_ps128(values))));
    store256(to + 32, __m256i(_mm256_cvtps_pd(_mm256_extractf128_ps(values, 1))));
  }

  static Floats widen_eight(__m128i codes) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(codes)); }

  // Makes a NaN quiet, and clears the bits that would round it up.
  static Floats cut_nans(Floats values) {
    const auto cut = Floats((Bits(values) & 0xFFFF0000) | uint32_t{kBf16Quiet} << 16);
    return _mm256_blendv_ps(values, cut, _mm256_cmp_ps(values, values, _CMP_UNORD_Q));
  }

  // Rounds sixteen values at once, with their high and low halves apart.
  static __m256i to_bf16(Floats first, Floats second) {
    if (_mm256_movemask_ps(_mm256_cmp_ps(first, second, _CMP_UNORD_Q)) != 0) [[unlikely]] {
      first = cut_nans(first);
      second = cut_nans(second);
    }
    static constexpr int8_t kLowsThenHighs[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    const __m256i a = _mm256_shuffle_epi8(__m256i(first), load_twice(kLowsThenHighs));
    const __m256i b = _mm256_shuffle_epi8(__m256i(second), load_twice(kLowsThenHighs));
    const auto lows = Shorts(_mm256_unpacklo_epi64(a, b));
    const auto highs = Shorts(_mm256_unpackhi_epi64(a, b));
    // An odd high half tips a tie upwards. A comparison that holds gives -1.
    const Shorts past_half = ((lows | (highs & 1)) ^ INT16_MIN) > 0;
    return _mm256_permute4x64_epi64(_mm256_sub_epi16(__m256i(highs), __m256i(past_half)), 0xD8);
  }

  // Turns a float's bits into an integer key of the same order, and back.
  static Ints flip_negatives(Ints bits) { return bits ^ ((bits >> 31) & INT32_MAX); }
  static Shorts flip_negatives(Shorts bits) { return bits ^ ((bits >> 15) & INT16_MAX); }

  static Ints clear_signs(Ints bits) { return bits & INT32_MAX; }
  static Shorts clear_signs(Shorts bits) { return bits & INT16_MAX; }

  // f16 and bf16 are compared as they are, sixteen at a time.
  template <DType kDType>
  using BitsOf = std::conditional_t<size_of(kDType) == 2, Shorts, Ints>;
  template <DType kDType>
  static constexpr size_t kBitsParts = size_of(kDType) == 2 ? kParts / 2 : kParts;

  template <DType kDType>
  static BitsOf<kDType> load_bits(const std::byte* groups, size_t group, size_t part) {
    const size_t value = group * kGroupValues + part * kGroupValues / kBitsParts<kDType>;
    if constexpr (size_of(kDType) == 2) {
      return Shorts(load256(groups + value * size_of(kDType)));
    } else {
      return Ints(load<kDType>(groups + value * size_of(kDType)));
    }
  }

  // An f16 or bf16 is in the high half of each lane.
  template <DType kDType>
  static Floats to_floats(BitsOf<kDType> bits) {
    if constexpr (kDType == DType::F16) {
      const auto halves = __m256i(Bits(bits) >> 16);
      return _mm256_cvtph_ps(
          _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
    } else {
      return Floats(kDType == DType::BF16 ? Bits(bits) & 0xFFFF0000 : Bits(bits));
    }
  }

  template <End kEnd, typename Keys>
  static Keys pick(Keys a, Keys b) {
    if constexpr (kEnd == End::Low) {
      return a < b ? a : b;
    } else {
      return a > b ? a : b;
    }
  }

  // In each 128-bit half, 32-bit element i gets the extreme of that half of keys[i].
  template <End kEnd, typename Keys>
  static __m256i reduce_four(const Keys* keys) {
    __m256i pairs[2];
    STATECACHE_UNROLL
    for (size_t i = 0; i < 2; ++i) {
      const auto a = __m256i(keys[2 * i]);
      const auto b = __m256i(keys[2 * i + 1]);
      pairs[i] = __m256i(pick<kEnd>(Keys(_mm256_unpacklo_epi32(a, b)), Keys(_mm256_unpackhi_epi32(a, b))));
    }
    return __m256i(pick<kEnd>(Keys(_mm256_unpacklo_epi64(pairs[0], pairs[1])),
                              Keys(_mm256_unpackhi_epi64(pairs[0], pairs[1]))));
  }

  // Lane i, or its high half, gets the extreme of keys[i].
  template <End kEnd, typename Keys>
  static Keys reduce(const Keys (&keys)[kLanes]) {
    const __m256i first = reduce_four<kEnd>(keys);
    const __m256i second = reduce_four<kEnd>(keys + 4);
    const Keys extremes = pick<kEnd>(Keys(_mm256_blend_epi32(first, second, 0xF0)),
                                     Keys(_mm256_permute2x128_si256(first, second, 0x21)));
    return std::is_same_v<Keys, Shorts> ? pick<kEnd>(extremes, Keys(Bits(extremes) << 16)) : extremes;
  }
};

STATECACHE_END_VECTOR_CODE

}  // namespace

const KernelSet& avx2_kernels() {
  static constexpr KernelSet kAvx2 = vector_kernels<Avx2>("avx2");
  return kAvx2;
}

}  // namespace statecache::codec

#endif
