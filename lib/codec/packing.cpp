#include "codec/packing.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "codec/kernels.h"
#include "codec/layout.h"
#include "codec/scalar.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace statecache::codec {
namespace {

constexpr size_t kGroup = kGroupValues;
constexpr size_t kGroupCodeBytes = kGroup / 2;
constexpr size_t kHeaderBytes = 4;
constexpr size_t kEscapeBytes = 4;
constexpr unsigned kCodes = 15;
// So the exponent of NaN and infinity is always an escape.
constexpr unsigned kMaxBase = 254 - kCodes;
constexpr size_t kMinValues = 256;
constexpr size_t kMaxValues = size_t{1} << 24U;
constexpr size_t kValuesPerEscape = 16;
constexpr size_t kSampledValues = 256;

uint8_t exponent_of(uint16_t value) {
  return static_cast<uint8_t>(value >> 7U);
}

// The codes stand for the exponents just above it.
uint8_t choose_base(const std::byte* values, size_t count) {
  std::array<uint16_t, 256> seen{};
  const size_t step = (count / kSampledValues - 1) | 1U;  // odd, so that it visits every channel
  for (size_t i = 0; i < kSampledValues; ++i) {
    ++seen[exponent_of(read_unaligned<uint16_t>(values + 2 * (i * step)))];
  }
  unsigned covered = 0;
  for (unsigned exponent = 1; exponent <= kCodes; ++exponent) {
    covered += seen[exponent];
  }
  unsigned best = covered;
  unsigned lowest = 0;
  unsigned highest = 0;
  for (unsigned base = 1; base <= kMaxBase; ++base) {
    covered += seen[base + kCodes] - seen[base];
    lowest = covered > best ? base : lowest;
    highest = covered > best || (covered == best && highest + 1 == base) ? base : highest;
    best = std::max(best, covered);
  }
  // Small values thin out slowly and large ones quickly, so most of any slack goes below the sample.
  return static_cast<uint8_t>(std::min(lowest + 1, highest));
}

struct Planes {
  std::byte* fractions = nullptr;
  std::byte* codes = nullptr;
};

// Each packs groups until one has escapes. It gives the next group, and that one's escapes as bits.
using PackGroups = size_t (*)(const std::byte* values, size_t group, size_t end, uint8_t base, Planes planes,
                              uint32_t& escapes);
using UnpackGroups = void (*)(const std::byte* fractions, const std::byte* codes, size_t groups, uint8_t base,
                              std::byte* output);

size_t pack_groups(const std::byte* values, size_t group, size_t end, uint8_t base, Planes planes,
                   uint32_t& escapes) {
  for (escapes = 0; group < end && escapes == 0; ++group) {
    std::array<uint16_t, kGroup> own{};
    std::array<uint8_t, kGroup> fractions{};
    std::array<uint8_t, kGroup> codes{};
    std::array<uint8_t, kGroup> escaped{};
    std::memcpy(own.data(), values + 2 * kGroup * group, sizeof own);
    uint8_t has_escape = 0;
    for (size_t i = 0; i < kGroup; ++i) {
      const auto code = static_cast<uint8_t>(exponent_of(own[i]) - base);
      fractions[i] = static_cast<uint8_t>(own[i] << 1U | own[i] >> 15U);
      codes[i] = code <= kCodes ? code : 0;
      escaped[i] = codes[i] == 0 && exponent_of(own[i]) != 0 ? 1 : 0;
      has_escape |= escaped[i];
    }
    for (size_t i = 0; i < kGroupCodeBytes; ++i) {
      codes[i] |= static_cast<uint8_t>(codes[i + kGroupCodeBytes] << 4U);
    }
    std::memcpy(planes.fractions + kGroup * group, fractions.data(), kGroup);
    std::memcpy(planes.codes + kGroupCodeBytes * group, codes.data(), kGroupCodeBytes);
    for (size_t i = 0; has_escape != 0 && i < kGroup; ++i) {
      escapes |= uint32_t{escaped[i]} << i;
    }
  }
  return group;
}

void unpack_groups(const std::byte* fractions, const std::byte* codes, size_t groups, uint8_t base,
                   std::byte* output) {
  for (size_t group = 0; group < groups; ++group) {
    std::array<uint8_t, kGroup> own{};
    std::array<uint8_t, kGroup> own_codes{};
    std::array<uint16_t, kGroup> values{};
    std::memcpy(own.data(), fractions + kGroup * group, kGroup);
    std::memcpy(own_codes.data(), codes + kGroupCodeBytes * group, kGroupCodeBytes);
    for (size_t i = 0; i < kGroupCodeBytes; ++i) {
      own_codes[i + kGroupCodeBytes] = own_codes[i] >> 4U;
      own_codes[i] &= kCodes;
    }
    for (size_t i = 0; i < kGroup; ++i) {
      const auto exponent = static_cast<uint8_t>(own_codes[i] == 0 ? 0 : base + own_codes[i]);
      values[i] = static_cast<uint16_t>(own[i] << 15U | exponent << 7U | own[i] >> 1U);
    }
    std::memcpy(output + sizeof values * group, values.data(), sizeof values);
  }
}

#if defined(__x86_64__)
// AVX2 narrows and widens within each half of a vector. Swapping the middle quarters makes up for that.
constexpr int kSwapMiddle = 0xD8;

[[gnu::target("avx2")]] size_t pack_groups_avx2(const std::byte* values, size_t group, size_t end,
                                                uint8_t base, Planes planes, uint32_t& escapes) {
  const __m256i bases = _mm256_set1_epi8(static_cast<char>(base));
  const __m256i low_bytes = _mm256_set1_epi16(0xFF);
  const __m256i zeros = _mm256_setzero_si256();
  uint32_t found = 0;
  for (; group < end && found == 0; ++group) {
    const auto* own = reinterpret_cast<const __m256i*>(values + 2 * kGroup * group);
    __m256i a = _mm256_loadu_si256(own);
    __m256i b = _mm256_loadu_si256(own + 1);
    a = _mm256_or_si256(_mm256_add_epi16(a, a), _mm256_srli_epi16(a, 15));
    b = _mm256_or_si256(_mm256_add_epi16(b, b), _mm256_srli_epi16(b, 15));
    const __m256i fractions =
        _mm256_packus_epi16(_mm256_and_si256(a, low_bytes), _mm256_and_si256(b, low_bytes));
    const __m256i exponents = _mm256_permute4x64_epi64(
        _mm256_packus_epi16(_mm256_srli_epi16(a, 8), _mm256_srli_epi16(b, 8)), kSwapMiddle);
    __m256i codes = _mm256_sub_epi8(exponents, bases);
    codes =
        _mm256_and_si256(codes, _mm256_cmpeq_epi8(_mm256_min_epu8(codes, _mm256_set1_epi8(kCodes)), codes));
    found = static_cast<uint32_t>(_mm256_movemask_epi8(
        _mm256_andnot_si256(_mm256_cmpeq_epi8(exponents, zeros), _mm256_cmpeq_epi8(codes, zeros))));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(planes.fractions + kGroup * group),
                        _mm256_permute4x64_epi64(fractions, kSwapMiddle));
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(planes.codes + kGroupCodeBytes * group),
        _mm_or_si128(_mm256_castsi256_si128(codes), _mm_slli_epi16(_mm256_extracti128_si256(codes, 1), 4)));
  }
  escapes = found;
  return group;
}

[[gnu::target("avx2")]] void unpack_groups_avx2(const std::byte* fractions, const std::byte* codes,
                                                size_t groups, uint8_t base, std::byte* output) {
  std::array<uint8_t, kCodes + 1> table{};
  for (unsigned code = 1; code <= kCodes; ++code) {
    table[code] = static_cast<uint8_t>(base + code);
  }
  const __m256i exponent_of_code =
      _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table.data())));
  const __m256i nibble_shifts = _mm256_setr_epi64x(0, 0, 4, 4);
  for (size_t group = 0; group < groups; ++group) {
    const __m256i pairs = _mm256_broadcastsi128_si256(
        _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes + kGroupCodeBytes * group)));
    const __m256i own_codes =
        _mm256_and_si256(_mm256_srlv_epi64(pairs, nibble_shifts), _mm256_set1_epi8(kCodes));
    const __m256i exponents =
        _mm256_permute4x64_epi64(_mm256_shuffle_epi8(exponent_of_code, own_codes), kSwapMiddle);
    const __m256i own = _mm256_permute4x64_epi64(
        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(fractions + kGroup * group)), kSwapMiddle);
    const __m256i a = _mm256_unpacklo_epi8(own, exponents);
    const __m256i b = _mm256_unpackhi_epi8(own, exponents);
    auto* values = reinterpret_cast<__m256i*>(output + 2 * kGroup * group);
    _mm256_storeu_si256(values, _mm256_or_si256(_mm256_srli_epi16(a, 1), _mm256_slli_epi16(a, 15)));
    _mm256_storeu_si256(values + 1, _mm256_or_si256(_mm256_srli_epi16(b, 1), _mm256_slli_epi16(b, 15)));
  }
}
#endif

// Compilers turn the portable loops into NEON.
std::pair<PackGroups, UnpackGroups> kernels_of([[maybe_unused]] Packer packer) {
#if defined(__x86_64__)
  if (packer == Packer::Fastest && supported_kernels().size() > 1) {
    return {pack_groups_avx2, unpack_groups_avx2};
  }
#endif
  return {pack_groups, unpack_groups};
}

}  // namespace

CodePlane code_plane_of(size_t values) {
  return {kHeaderBytes + kGroup * groups_in(values), kGroupCodeBytes * groups_in(values)};
}

std::optional<Packed> pack(util::Bytes values, std::byte* output, Packer packer) {
  const size_t count = values.size() / 2;
  if (count < kMinValues || count > kMaxValues) {
    return std::nullopt;
  }
  const uint8_t base = choose_base(values.data(), count);
  const CodePlane plane = code_plane_of(count);
  const PackGroups pack_some = kernels_of(packer).first;
  Packed packed{plane.offset + plane.bytes};
  uint32_t escape_count = 0;
  // `source` has `groups` whole groups, the first of which is the segment's group number `first`.
  const auto pack_all = [&](const std::byte* source, size_t first, size_t groups) {
    const Planes planes{output + kHeaderBytes + kGroup * first,
                        output + plane.offset + kGroupCodeBytes * first};
    for (size_t group = 0; group < groups;) {
      uint32_t escapes = 0;
      group = pack_some(source, group, groups, base, planes, escapes);
      for (; escapes != 0; escapes &= escapes - 1) {
        if (++escape_count > count / kValuesPerEscape) {
          return false;
        }
        const size_t place = kGroup * (group - 1) + __builtin_ctz(escapes);
        const uint8_t exponent = exponent_of(read_unaligned<uint16_t>(source + 2 * place));
        const auto escape = static_cast<uint32_t>((kGroup * first + place) << 8U | exponent);
        std::memcpy(output + packed.bytes, &escape, kEscapeBytes);
        packed.bytes += kEscapeBytes;
        packed.has_non_finite |= exponent == UINT8_MAX;
      }
    }
    return true;
  };
  std::array<std::byte, 2 * kGroup> last{};
  std::ranges::copy(values.last(2 * (count % kGroup)), last.begin());
  if (!pack_all(values.data(), 0, count / kGroup) ||
      !pack_all(last.data(), count / kGroup, count % kGroup > 0 ? 1 : 0)) {
    return std::nullopt;
  }
  const uint32_t header = escape_count << 8U | base;
  std::memcpy(output, &header, kHeaderBytes);
  return packed;
}

uint32_t PackedValues::escape(size_t place) const {
  return read_unaligned<uint32_t>(escapes_.data() + kEscapeBytes * place);
}

std::optional<PackedValues> PackedValues::parse(util::Bytes bytes, size_t values) {
  const CodePlane plane = code_plane_of(values);
  if (values > kMaxValues || bytes.size() < plane.offset + plane.bytes) {
    return std::nullopt;
  }
  const auto header = read_unaligned<uint32_t>(bytes.data());
  PackedValues packed;
  packed.base_ = static_cast<uint8_t>(header);
  packed.fractions_ = bytes.data() + kHeaderBytes;
  packed.codes_ = bytes.data() + plane.offset;
  packed.escapes_ = bytes.subspan(plane.offset + plane.bytes);
  const size_t escapes = header >> 8U;
  if (packed.base_ > kMaxBase || packed.escapes_.size() != kEscapeBytes * escapes) {
    return std::nullopt;
  }
  for (size_t place = 0, least = 0; place < escapes; ++place) {
    const size_t index = packed.escape(place) >> 8U;
    if (index < least || index >= values) {
      return std::nullopt;
    }
    least = index + 1;
  }
  return packed;
}

void PackedValues::unpack(size_t first, size_t count, std::byte* output, Packer packer) const {
  const UnpackGroups unpack_some = kernels_of(packer).second;
  for (size_t at = first, end = first + count; at < end;) {
    const size_t group = at / kGroup;
    const size_t whole = at % kGroup == 0 ? (end - at) / kGroup : 0;
    const size_t taken = whole > 0 ? kGroup * whole : std::min(end, kGroup * (group + 1)) - at;
    std::byte* target = output + 2 * (at - first);
    if (whole > 0) {
      unpack_some(fractions_ + kGroup * group, codes_ + kGroupCodeBytes * group, whole, base_, target);
    } else {
      std::array<std::byte, 2 * kGroup> one{};
      unpack_some(fractions_ + kGroup * group, codes_ + kGroupCodeBytes * group, 1, base_, one.data());
      std::memcpy(target, one.data() + 2 * (at % kGroup), 2 * taken);
    }
    at += taken;
  }
  const size_t escapes = escapes_.size() / kEscapeBytes;
  size_t place = 0;
  for (size_t above = escapes; place < above;) {
    const size_t middle = (place + above) / 2;
    if (escape(middle) >> 8U < first) {
      place = middle + 1;
    } else {
      above = middle;
    }
  }
  for (; place < escapes && escape(place) >> 8U < first + count; ++place) {
    std::byte* target = output + 2 * ((escape(place) >> 8U) - first);
    const auto value =
        static_cast<uint16_t>(read_unaligned<uint16_t>(target) | (escape(place) & 0xFFU) << 7U);
    std::memcpy(target, &value, sizeof value);
  }
}

}  // namespace statecache::codec
