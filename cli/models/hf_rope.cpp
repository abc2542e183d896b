#include "cli/models/hf_rope.h"

#include "util/sha256.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxSettingBytes = 4096;  // what a manifest takes in a string

constexpr const char* kRopeFields[] = {
    "rope_theta",           "rope_scaling",          "rope_parameters",
    "rope_local_base_freq", "partial_rotary_factor", "partial_rotary_factors",
    "compress_rope_theta",  "swa_rope_theta",        "layer_rope_theta"};

// 10000 and 10000.0 are one setting.
Json with_real_numbers(Json value) {
  if (value.is_structured()) {
    for (Json& item : value) {
      item = with_real_numbers(item);
    }
  }
  return value.is_number() ? Json(value.get<double>()) : value;
}

// Some families have a set of rope settings for each type of layer.
void collect_sets(const Json& rope, std::vector<const Json*>& sets) {
  if (rope.is_object()) {
    sets.push_back(&rope);
    for (const Json& inner : rope) {
      collect_sets(inner, sets);
    }
  }
}

Result<std::optional<RopeSwitch>> switch_of(const HfConfig& config, const Json& set) {
  const auto is = [&](std::string_view type) {
    return word_of(member_of(set, "rope_type")) == type || word_of(member_of(set, "type")) == type;
  };
  // Phi-3 once called longrope "su" and "yarn".
  const bool is_long = is("longrope") || is("su") || set.contains("long_factor");
  const bool is_static = config.family().quirk == Quirk::StaticAlphaRope && member_of(set, "alpha") > 0;
  if (!is_long && (!is("dynamic") || is_static)) {
    return std::optional<RopeSwitch>();
  }
  constexpr const char* kOriginal = "original_max_position_embeddings";
  const HfConfig seen =
      config.has(kOriginal) ? config : config.with({{kOriginal, member_of(set, kOriginal)}});
  SC_ASSIGN(const uint64_t tokens,
            seen.number(is_long && seen.has(kOriginal) ? kOriginal : "max_position_embeddings"));
  return std::optional(RopeSwitch{.tokens = tokens, .is_continuous = !is_long});
}

}  // namespace

std::map<std::string, std::string> rope_settings(const HfConfig& config) {
  std::map<std::string, std::string> settings;
  for (const char* name : kRopeFields) {
    if (config.has(name)) {
      const std::string text = json_text(with_real_numbers(config.at(name)));
      settings[name] =
          text.size() <= kMaxSettingBytes ? text : "sha256:" + to_hex(util::Sha256().field(text).finish());
    }
  }
  return settings;
}

Result<std::optional<RopeSwitch>> rope_switch(const HfConfig& config) {
  std::vector<const Json*> sets;
  collect_sets(config.at("rope_scaling"), sets);
  collect_sets(config.at("rope_parameters"), sets);
  std::optional<RopeSwitch> first;
  for (const Json* set : sets) {
    SC_ASSIGN(const std::optional<RopeSwitch> each, switch_of(config, *set));
    if (each && first) {
      // With two lengths at which something changes, only the range below both is one regime for sure.
      first->is_continuous = first->is_continuous || each->is_continuous || each->tokens != first->tokens;
      first->tokens = std::min(first->tokens, each->tokens);
    } else if (each) {
      first = each;
    }
  }
  return first;
}

Result<uint64_t> rotated_size(const HfConfig& config, uint64_t head_size) {
  for (const char* name : {"rope_parameters.partial_rotary_factor", "rope_scaling.partial_rotary_factor",
                           "partial_rotary_factor"}) {
    const Json& factor = config.at(name);
    if (factor.is_null()) {
      continue;
    }
    if (!factor.is_number() || factor <= 0 || factor > 1) {
      return config.unexpected(name, "a number above 0, up to 1");
    }
    const auto size = static_cast<uint64_t>(static_cast<double>(head_size) * factor.get<double>());
    return size + size % 2;  // values turn in pairs
  }
  return head_size;
}

}  // namespace statecache::cli
