// Parsing and printing of the small value types.
#include <ostream>

#include "manifest/enum_names.h"
#include "manifest/geometry.h"
#include "manifest/hash.h"
#include "statecache/manifest.h"
#include "statecache/prompt.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache {
namespace {

using Dimension = StateTensorDimension;

CachePolicyError not_positive(Dimension::Kind kind, int32_t n) {
  return {
      fmt::format("{} needs a positive number, not {}", model::word_for(kind, model::kDimensionWords), n)};
}

}  // namespace

std::string_view to_string(ErrorCode code) {
  static constexpr auto kWords =
      model::words("unknown", "invalid_argument", "unknown_manifest", "missing_prefix", "lease_gone",
                   "damaged", "no_space", "refused", "busy", "unavailable", "deadline_exceeded", "io",
                   "protocol", "version_mismatch", "internal");
  return model::word_for(code, kWords);
}

std::string_view to_string(StopReason reason) {
  static constexpr auto kWords = model::words("complete", "unknown_manifest", "diverged", "evicted",
                                              "expired", "no_checkpoint", "incomplete_window", "damaged");
  return model::word_for(reason, kWords);
}

std::string_view to_string(Role role) {
  return model::word_for(role, model::kRoleWords);
}

std::string to_hex(const Digest& digest) {
  return util::to_hex(std::as_bytes(std::span(digest)));
}

std::string_view to_string(DType dtype) {
  return model::word_for(dtype, model::kDTypeWords);
}

Result<DType> parse_dtype(std::string_view name) {
  SC_ASSIGN(const size_t index, model::find_word("dtype", name, model::kDTypeWords));
  return static_cast<DType>(index);
}

Result<CacheQuantType> CacheQuantType::from_u8(uint8_t number) {
  if (number >= kCount) {
    return util::invalid("unknown cache type number {} (expected 0 to {})", number, kCount - 1);
  }
  return CacheQuantType(static_cast<Value>(number));
}

Result<CacheQuantType> CacheQuantType::parse(std::string_view name) {
  // The other variant names differ from the printed ones by letter case alone.
  if (util::to_lower(name) == "iq4nl") {
    return CacheQuantType(Iq4Nl);
  }
  SC_ASSIGN(const size_t index, model::find_word("cache type", name, model::kCacheTypeWords));
  return CacheQuantType(static_cast<Value>(index));
}

std::string_view to_string(CacheQuantType type) {
  return model::word_for(type.to_u8(), model::kCacheTypeWords);
}

std::ostream& operator<<(std::ostream& stream, CacheQuantType type) {
  return stream << to_string(type);
}

std::ostream& operator<<(std::ostream& stream, CacheQuantType::Value type) {
  return stream << CacheQuantType(type);
}

std::string_view to_string(KvStorage storage) {
  return model::word_for(storage, model::kKvStorageWords);
}

std::ostream& operator<<(std::ostream& stream, KvStorage storage) {
  return stream << to_string(storage);
}

std::string_view to_string(Transform transform) {
  static constexpr auto kWords = model::words("none", "rotated", "centered");
  return model::word_for(transform, kWords);
}

Result<KvStorage> parse_kv_storage(std::string_view name) {
  SC_ASSIGN(const size_t index, model::find_word("KV storage", name, model::kKvStorageWords));
  return static_cast<KvStorage>(index);
}

Result<Dimension, CachePolicyError> StateTensorDimension::prefix_tokens_div(int32_t n) {
  if (n <= 0) {
    return not_positive(Kind::PrefixTokensDiv, n);
  }
  return Dimension(Kind::PrefixTokensDiv, static_cast<uint32_t>(n));
}

Result<Dimension, CachePolicyError> StateTensorDimension::prefix_tokens_rem(int32_t n) {
  if (n <= 0) {
    return not_positive(Kind::PrefixTokensRem, n);
  }
  return Dimension(Kind::PrefixTokensRem, static_cast<uint32_t>(n));
}

Result<Dimension, CachePolicyError> StateTensorDimension::fixed(int32_t n) {
  if (n <= 0) {
    return not_positive(Kind::Fixed, n);
  }
  return Dimension(Kind::Fixed, static_cast<uint32_t>(n));
}

uint64_t StateTensorDimension::extent(uint32_t batch, uint64_t tokens) const {
  switch (kind_) {
    case Kind::Batch:
      return batch;
    case Kind::PrefixTokens:
      return tokens;
    case Kind::PrefixTokensDiv:
      return tokens / n_;
    case Kind::PrefixTokensRem:
      return tokens % n_;
    case Kind::Fixed:
    case Kind::Scalar:
      break;
  }
  return n_;
}

std::string to_string(StateTensorDimension dimension) {
  const std::string_view word = model::word_for(dimension.kind(), model::kDimensionWords);
  return model::has_number(dimension.kind()) ? fmt::format("{}({})", word, dimension.n()) : std::string(word);
}

std::ostream& operator<<(std::ostream& stream, StateTensorDimension dimension) {
  return stream << to_string(dimension);
}

}  // namespace statecache

size_t std::hash<statecache::StateTensorDimension>::operator()(
    statecache::StateTensorDimension dimension) const noexcept {
  return statecache::model::hash_of(dimension.kind(), dimension.n());
}
