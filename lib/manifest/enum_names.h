// The fixed lists of words, each in the order of its enum, and the rule for names.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>

#include "statecache/error.h"

namespace statecache::model {

using Words = std::span<const std::string_view>;

template <class... Texts>
constexpr std::array<std::string_view, sizeof...(Texts)> words(const Texts&... texts) {
  return {texts...};
}

constexpr auto kDTypeWords = words("f64", "f32", "f16", "bf16", "i32", "u32", "i64", "u8");
constexpr auto kCacheTypeWords =
    words("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl");
constexpr auto kKvStorageWords = words("exact", "f16");
constexpr auto kRoleWords = words("key", "value", "rows", "state");
constexpr auto kDimensionWords =
    words("batch", "prefix_tokens", "prefix_tokens_div", "prefix_tokens_rem", "fixed", "scalar");
constexpr auto kTierWords = words("declared", "nvfp4");
constexpr auto kPhaseWords = words("prefill", "decode");
constexpr auto kObservationAxisWords =
    words("known", "batch", "sequence", "token_rows", "context", "unknown");

// A number that came from the wire may lie outside its enum.
template <class Enum>
std::string_view word_for(Enum value, Words valid) {
  const auto index = static_cast<size_t>(value);
  return index < valid.size() ? valid[index] : "unknown";
}

// "unknown <what> 'word' (expected a, b or c); did you mean 'a'?"
Error unknown_word(std::string_view what, std::string_view word, Words valid);

// The word's index, whatever its letter case.
Result<size_t> find_word(std::string_view what, std::string_view word, Words valid);

// A name is 1 to kMaxNameBytes of printable UTF-8.
Status validate_name(std::string_view name);

}  // namespace statecache::model
