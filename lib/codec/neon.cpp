// The primitives of the vector kernels on 64-bit Arm. avx2.cpp says what each must do.
#if defined(__AARCH64EL__)

#include <arm_neon.h>

#include "codec/vector_kernels.h"

namespace statecache::codec {
namespace {

class Neon {
 public:
  static constexpr size_t kLanes = 4;
  static constexpr size_t kParts = kGroupValues / kLanes;

  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Words = uint64_t __attribute__((vector_size(16)));

  // One byte for each value of a group. A compiler would work on a 32-byte vector one byte at a time.
  struct Codes {
    int8x16_t first;
    int8x16_t second;

    Codes operator-(Codes other) const { return {first - other.first, second - other.second}; }
    Codes operator>(Codes other) const {
      return {int8x16_t(vcgtq_s8(first, other.first)), int8x16_t(vcgtq_s8(second, other.second))};
    }
    void operator|=(Codes other) { *this = {first | other.first, second | other.second}; }
    void operator&=(int8_t mask) { *this = {first & mask, second & mask}; }
    void operator-=(int8_t code) { *this = {first - code, second - code}; }
  };

  template <DType kDType>
  static Floats load(const std::byte* from) {
    if constexpr (kDType == DType::F64) {
      return vcvt_high_f32_f64(vcvt_f32_f64(read_unaligned<float64x2_t>(from)),
                               read_unaligned<float64x2_t>(from + 16));
    } else if constexpr (kDType == DType::F32) {
      return read_unaligned<Floats>(from);
    } else if constexpr (kDType == DType::F16) {
      return vcvt_f32_f16(read_unaligned<float16x4_t>(from));
    } else {
      return Floats(vshll_n_u16(read_unaligned<uint16x4_t>(from), 16));
    }
  }

  template <DType kDType>
  static void store(std::byte* to, Floats first, Floats second) {
    if constexpr (kDType == DType::F64) {
      store_f64(to, first);
      store_f64(to + 32, second);
    } else if constexpr (kDType == DType::F32) {
      write_unaligned(to, first);
      write_unaligned(to + 16, second);
    } else if constexpr (kDType == DType::F16) {
      write_unaligned(to, vcvt_high_f16_f32(vcvt_f16_f32(first), second));
    } else {
      write_unaligned(to, vuzp2q_u16(to_bf16(first), to_bf16(second)));
    }
  }

  static Floats broadcast_f16(const std::byte* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(read_unaligned<uint16_t>(from))));
  }

  static uint32_t lanes_of(Ints comparison) { return vaddvq_u32(uint32x4_t(comparison & Ints{1, 2, 4, 8})); }

  static Ints truncate(Floats values) { return vcvtq_s32_f32(values); }
  static Ints floor(Floats values) { return vcvtmq_s32_f32(values); }
  static Ints round(Floats values) { return vcvtaq_s32_f32(values); }

  // Arm's minimum and maximum give NaN if either operand is one.
  template <DType kDType>
  static void find_extremes(const std::byte* groups, Floats& lowest, Floats& highest) {
    Floats lows[kLanes];
    Floats highs[kLanes];
    STATECACHE_UNROLL
    for (size_t lane = 0; lane < kLanes; ++lane) {
      lows[lane] = highs[lane] = load_part<kDType>(groups, lane, 0);
      STATECACHE_UNROLL
      for (size_t part = 1; part < kParts; ++part) {
        const Floats values = load_part<kDType>(groups, lane, part);
        lows[lane] = vminq_f32(lows[lane], values);
        highs[lane] = vmaxq_f32(highs[lane], values);
      }
    }
    lowest = vpminq_f32(vpminq_f32(lows[0], lows[1]), vpminq_f32(lows[2], lows[3]));
    highest = vpmaxq_f32(vpmaxq_f32(highs[0], highs[1]), vpmaxq_f32(highs[2], highs[3]));
  }

  template <DType kDType>
  static Floats find_magnitudes(const std::byte* groups) {
    Floats lowest;
    Floats highest;
    find_extremes<kDType>(groups, lowest, highest);
    return vmaxq_f32(vabsq_f32(lowest), vabsq_f32(highest));
  }

  static Floats add_in_order(Floats sums, const Floats (&terms)[kLanes]) {
    const float32x4x4_t columns = vld4q_f32(reinterpret_cast<const float*>(terms));
    return sums + columns.val[0] + columns.val[1] + columns.val[2] + columns.val[3];
  }

  static Codes narrow(const Ints (&parts)[kParts]) { return {narrow_four(parts), narrow_four(parts + 4)}; }

  static Codes at_most(Codes codes, int8_t top) {
    return {vminq_s8(codes.first, vdupq_n_s8(top)), vminq_s8(codes.second, vdupq_n_s8(top))};
  }

  static void widen(Codes codes, Floats (&parts)[kParts]) {
    widen_sixteen(codes.first, parts);
    widen_sixteen(codes.second, parts + 4);
  }

  static void widen(const std::byte* codes, Floats (&parts)[kParts]) {
    widen(Codes{read_unaligned<int8x16_t>(codes), read_unaligned<int8x16_t>(codes + 16)}, parts);
  }

  static Codes look_up(const int8_t (&table)[16], Codes indexes) {
    const int8x16_t entries = vld1q_s8(table);
    return {vqtbl1q_s8(entries, uint8x16_t(indexes.first)), vqtbl1q_s8(entries, uint8x16_t(indexes.second))};
  }

  static void store_nibbles(std::byte* to, Codes codes) {
    write_unaligned(to, vsliq_n_s8(codes.first, codes.second, 4));
  }

  static Codes load_nibbles(const std::byte* from) {
    const auto bytes = read_unaligned<uint8x16_t>(from);
    return {int8x16_t(bytes & 15), int8x16_t(bytes >> 4)};
  }

  static uint32_t pack_fifth_bits(Codes codes) {
    const int8x16_t fifth = vdupq_n_s8(16);
    const uint8x16_t pairs =
        vpaddq_u8(vtstq_s8(codes.first, fifth) & own_bits(), vtstq_s8(codes.second, fifth) & own_bits());
    const uint8x16_t fours = vpaddq_u8(pairs, pairs);
    return vgetq_lane_u32(uint32x4_t(vpaddq_u8(fours, fours)), 0);
  }

  static Codes unpack_fifth_bits(uint32_t bits) { return {spread_sixteen(bits), spread_sixteen(bits >> 16)}; }

 private:
  template <DType kDType>
  static Floats load_part(const std::byte* groups, size_t group, size_t part) {
    return load<kDType>(groups + (group * kGroupValues + part * kLanes) * size_of(kDType));
  }

  static void store_f64(std::byte* to, Floats values) {
    write_unaligned(to, vcvt_f64_f32(vget_low_f32(values)));
    write_unaligned(to + 16, vcvt_high_f64_f32(values));
  }

  // In the high half of each lane.
  static uint16x8_t to_bf16(Floats values) {
    const auto bits = uint32x4_t(values);
    const uint32x4_t rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    return uint16x8_t(vbslq_u32(vceqq_f32(values, values), rounded, bits | uint32_t{kBf16Quiet} << 16));
  }

  // Every code of a batch that is kept fits in a byte, so this needn't saturate.
  static int8x16_t narrow_four(const Ints* parts) {
    return vuzp1q_s8(int8x16_t(vuzp1q_s16(int16x8_t(parts[0]), int16x8_t(parts[1]))),
                     int8x16_t(vuzp1q_s16(int16x8_t(parts[2]), int16x8_t(parts[3]))));
  }

  static void widen_sixteen(int8x16_t codes, Floats* parts) {
    const int16x8_t low = vmovl_s8(vget_low_s8(codes));
    const int16x8_t high = vmovl_high_s8(codes);
    parts[0] = vcvtq_f32_s32(vmovl_s16(vget_low_s16(low)));
    parts[1] = vcvtq_f32_s32(vmovl_high_s16(low));
    parts[2] = vcvtq_f32_s32(vmovl_s16(vget_low_s16(high)));
    parts[3] = vcvtq_f32_s32(vmovl_high_s16(high));
  }

  // Byte i has bit i % 8 set.
  static uint8x16_t own_bits() { return uint8x16_t(vdupq_n_u64(0x8040'2010'0804'0201)); }

  static int8x16_t spread_sixteen(uint32_t bits) {
    const uint8x16_t bytes =
        vcombine_u8(vdup_n_u8(static_cast<uint8_t>(bits)), vdup_n_u8(static_cast<uint8_t>(bits >> 8)));
    return int8x16_t(vtstq_u8(bytes, own_bits()) & 16);
  }
};

}  // namespace

const KernelSet& neon_kernels() {
  static constexpr KernelSet kNeon = vector_kernels<Neon>("neon");
  return kNeon;
}

}  // namespace statecache::codec

#endif
