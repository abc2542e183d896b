#include "cli/models/hf_layers.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using Json = nlohmann::json;
using Types = std::vector<LayerType>;
using enum LayerType;

// A field with an entry for each layer: a list, or a string of letters.
struct LayerList {
  std::string_view field;
  std::map<std::string, LayerType> types;
};

const std::vector<LayerList>& layer_lists() {
  static const std::vector<LayerList> lists = {
      {"layer_types",
       {{"full_attention", Full},
        {"attention", Full},
        {"sliding_attention", Sliding},
        {"chunked_attention", Chunked},
        {"indexed_attention", Indexed},
        {"deepseek_sparse_attention", Indexed},
        {"qwen_sparse_attention", Indexed},
        {"minimax_m3_sparse", Indexed},
        {"compressed_sparse_attention", CompressedSparse},
        {"heavily_compressed_attention", HeavilyCompressed},
        {"linear_attention", Recurrent},
        {"mamba", Recurrent},
        {"conv", Recurrent},
        {"hybrid", Parallel},
        {"mlp", Stateless},
        {"moe", Stateless}}},
      {"hybrid_override_pattern", {{"m", Recurrent}, {"*", Full}, {"-", Stateless}, {"e", Stateless}}},
      {"compress_ratios", {{"0", Sliding}, {"4", CompressedSparse}, {"128", HeavilyCompressed}}},
      {"hybrid_layer_pattern", {{"0", Full}, {"1", Sliding}}},
      {"attn_type_list", {{"0", Recurrent}, {"1", Full}}},
      {"sparse_attention_config.sparse_attention_freq", {{"0", Full}, {"1", Indexed}}},
  };
  return lists;
}

Result<Types> listed_types(const HfConfig& config, const LayerList& list) {
  const Json& entries = config.at(list.field);
  const std::string letters = word_of(entries);
  const uint64_t length = entries.is_array() ? entries.size() : letters.size();
  SC_ASSIGN(const uint64_t count,
            config.number("num_hidden_layers", std::clamp<uint64_t>(length, 1, kMaxModelLayers), 1,
                          kMaxModelLayers));
  SC_ASSIGN(const uint64_t predictors, config.number("num_nextn_predict_layers", 0, 0));
  const bool may_be_longer = predictors > 0 || list.field == "compress_ratios";
  if (length < count || (length > count && !may_be_longer)) {
    return util::invalid("{} isn't a list of {} entries, as num_hidden_layers says", list.field, count);
  }
  Types types;
  for (uint64_t layer = 0; layer < count; ++layer) {
    const Json entry = entries.is_array() ? entries[layer] : Json(letters.substr(layer, 1));
    const std::string word = entry.is_string() ? word_of(entry) : json_text(entry);
    const auto type = list.types.find(word);
    if (type == list.types.end()) {
      return config.refusal(
          fmt::format("{} gives layer {} the type {}", list.field, layer, util::quote(word)));
    }
    types.push_back(type->second);
  }
  // The list settles what these would imply.
  config.ignore({"sliding_window", "use_sliding_window", "sliding_window_pattern", "_sliding_window_pattern",
                 "prefix_dense_sliding_window_pattern", "max_window_layers", "attention_chunk_size",
                 "full_attention_interval", "full_attn_idxs", "layer_group_size", "layer_switch",
                 "global_attn_every_n_layers", "global_attention_every_n_layers"});
  return types;
}

// `absent` stands for every layer if there is no such list.
Result<bool> is_listed(const HfConfig& config, std::string_view name, uint64_t number, bool absent) {
  const Json& list = config.at(name);
  if (!list.is_null() && !list.is_array()) {
    return config.unexpected(name, "a list of layers");
  }
  return list.is_null() ? absent : std::find(list.begin(), list.end(), number) != list.end();
}

Result<bool> has_rope(const HfConfig& config, uint64_t layer) {
  const Json& flags = config.at("no_rope_layers");  // in spite of its name, 1 means rope
  if (flags.empty()) {
    SC_ASSIGN(const uint64_t period, config.number("no_rope_layer_interval", 4));
    return (layer + 1) % period != 0;
  }
  if (!flags.is_array() || layer >= flags.size()) {
    return config.unexpected("no_rope_layers", "a 0 or a 1 for each layer");
  }
  return flags[layer] != 0;
}

Result<bool> is_full_in_pattern(const HfConfig& config, uint64_t layer) {
  // Such as "LLLG", for local and global.
  if (const std::string letters = word_of(config.at("sliding_window_pattern"));
      !letters.empty() && letters.find_first_not_of("lg") == std::string::npos) {
    return letters[layer % letters.size()] == 'g';
  }
  SC_ASSIGN(const uint64_t period, config.number("sliding_window_pattern"));
  return (layer + 1) % period == 0;
}

Result<LayerRule> rule_from_fields(const HfConfig& config) {
  constexpr std::pair<std::string_view, LayerRule> kRules[] = {
      {"full_attention_interval", LayerRule::LinearPattern},
      {"layer_group_size", LayerRule::LinearPattern},
      {"attn_layer_period", LayerRule::AttentionPeriod},
      {"attn_layer_indices", LayerRule::AttentionList},
      {"full_attn_idxs", LayerRule::ConvOrList},
      {"sliding_window_pattern", LayerRule::SlidingPattern}};
  for (const auto& [field, rule] : kRules) {
    if (config.has(field)) {
      return rule;
    }
  }
  if (config.has("max_window_layers")) {
    return LayerRule::SlidingFrom;
  }
  // Gemma 2's config doesn't say that only every other layer slides, and another type's may not either.
  SC_ASSIGN(const uint64_t window, config.number("sliding_window", 0, 0, UINT32_MAX));
  SC_ASSIGN(const uint64_t context, config.number("max_position_embeddings", UINT64_MAX, 0, UINT64_MAX));
  if (window > 0 && window < context) {
    return config.refusal(
        "sliding_window is set, and nothing says which layers slide; a copy of the config with layer_types "
        "would");
  }
  return LayerRule::Uniform;
}

Result<LayerType> implied_type(const HfConfig& config, LayerRule rule, uint64_t layer) {
  const LayerType sliding = config.has("sliding_window") && config.at("sliding_window") != 0 ? Sliding : Full;
  switch (rule) {
    case LayerRule::Uniform:
      return config.has("index_head_dim") ? Indexed : sliding;
    case LayerRule::SlidingPattern: {
      SC_ASSIGN(const bool is_full, sliding == Full ? true : is_full_in_pattern(config, layer));
      return is_full ? Full : Sliding;
    }
    case LayerRule::SlidingFrom:
    case LayerRule::SlidingEven: {
      config.ignore({"use_sliding_window"});
      SC_ASSIGN(const uint64_t edge, config.number("max_window_layers", {}, 0));
      return (rule == LayerRule::SlidingFrom ? layer >= edge : layer < edge && layer % 2 == 0) ? sliding
                                                                                               : Full;
    }
    case LayerRule::SlidingNoRope: {
      SC_ASSIGN(const bool rotates, has_rope(config, layer));
      return rotates ? Full : sliding;
    }
    case LayerRule::ChunkedRope: {
      SC_ASSIGN(const bool rotates, has_rope(config, layer));
      return rotates && config.has("attention_chunk_size") ? Chunked : Full;
    }
    case LayerRule::LinearPattern: {
      SC_ASSIGN(const uint64_t group, config.number("layer_group_size", 4));
      SC_ASSIGN(const uint64_t period, config.number("full_attention_interval", group));
      return (layer + 1) % period == 0 ? Full : Recurrent;
    }
    case LayerRule::AttentionPeriod: {
      SC_ASSIGN(const uint64_t period, config.number("attn_layer_period", 8));
      SC_ASSIGN(const uint64_t offset, config.number("attn_layer_offset", 4, 0));
      return layer % period == offset ? Full : Recurrent;
    }
    case LayerRule::AttentionList:
    case LayerRule::ConvOrList: {
      const bool is_conv = rule == LayerRule::ConvOrList;
      SC_ASSIGN(const bool attends,
                is_listed(config, is_conv ? "full_attn_idxs" : "attn_layer_indices", layer, is_conv));
      return attends ? Full : Recurrent;
    }
    case LayerRule::Recurrent:
      return Recurrent;
    case LayerRule::Parallel:
      return Parallel;
    case LayerRule::FromFields:
    case LayerRule::Listed:
      break;
  }
  return config.refusal("layer_types is missing");
}

Result<Types> types_of(const HfConfig& config) {
  const auto has_list = [&](const LayerList& list) { return config.has(list.field); };
  // Counting them also notes the later ones as read: a config that transformers saved has its maker's list
  // too.
  if (std::ranges::count_if(layer_lists(), has_list) > 0) {
    return listed_types(config, *std::ranges::find_if(layer_lists(), has_list));
  }
  SC_ASSIGN(uint64_t count, config.number("num_hidden_layers", {}, 1, kMaxModelLayers));
  if (config.family().quirk == Quirk::TwoAttentions && config.has("num_layers")) {
    SC_ASSIGN(count, config.number("num_layers", {}, 1, kMaxModelLayers / 2));
    count *= 2;
  }
  Types types;
  if (config.has("linear_attn_config")) {
    if (!config.has("linear_attn_config.kda_layers")) {
      return config.refusal("linear_attn_config has no kda_layers");
    }
    for (uint64_t number = 1; number <= count; ++number) {
      SC_ASSIGN(const bool is_linear, is_listed(config, "linear_attn_config.kda_layers", number, false));
      types.push_back(is_linear ? Recurrent : Full);
    }
    return types;
  }
  LayerRule rule = config.family().rule;
  if (rule == LayerRule::FromFields) {
    SC_ASSIGN(rule, rule_from_fields(config));
  }
  for (uint64_t layer = 0; layer < count; ++layer) {
    SC_ASSIGN(const LayerType type, implied_type(config, rule, layer));
    types.push_back(type);
  }
  return types;
}

// Makers' own fields for all layers of one type, under the names that other layers use.
Result<Json> overrides_for_type(const HfConfig& config, LayerType type) {
  Json overrides = Json::object();
  const auto take = [&](std::string_view from, const char* name) -> Status {
    if (config.has(from)) {
      SC_ASSIGN(overrides[name], config.number(from));
    }
    return {};
  };
  if (type == Sliding) {
    if (config.family().quirk == Quirk::DoubleSlidingHeads) {
      SC_ASSIGN(const uint64_t heads, config.number("num_key_value_heads"));
      overrides["num_key_value_heads"] = 2 * heads;
    }
    SC_TRY(take("swa_num_key_value_heads", "num_key_value_heads"));
    SC_TRY(take("swa_head_dim", "head_dim"));
    SC_TRY(take("swa_v_head_dim", "v_head_dim"));
    SC_TRY(take("attention_other_setting.num_attention_groups", "num_key_value_heads"));
    SC_TRY(take("attention_other_setting.head_dim", "head_dim"));
    // This one doesn't count the token that attends.
    if (config.has("sliding_window_size")) {
      SC_ASSIGN(const uint64_t earlier_tokens, config.number("sliding_window_size"));
      overrides["sliding_window"] = earlier_tokens + 1;
    }
  } else if (type == Full && !config.has("per_layer_config")) {
    if (config.family().quirk == Quirk::WideFullLayers) {
      overrides["head_dim"] = 512U;
    }
    SC_TRY(take("global_head_dim", "head_dim"));
    config.ignore({"num_global_key_value_heads"});
    if (config.at("attention_k_eq_v") == true) {
      SC_TRY(take("num_global_key_value_heads", "num_key_value_heads"));
    }
  }
  return overrides;
}

// transformers' own way: fields by the layer's number.
Status apply_per_layer_config(const HfConfig& config, std::vector<HfLayer>& layers) {
  for (const auto& [key, overrides] : config.at("per_layer_config").items()) {
    size_t layer = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), layer);
    if (error != std::errc() || end != key.data() + key.size() || layer >= layers.size() ||
        !overrides.is_object()) {
      return config.unexpected("per_layer_config", "an object of fields under each layer's number");
    }
    layers[layer].config = layers[layer].config.with(overrides);
  }
  return {};
}

// Models that an architecture search has pruned list what is left of each layer's attention.
Status apply_block_configs(const HfConfig& config, std::vector<HfLayer>& layers) {
  const Json& blocks = config.at("block_configs");
  if (blocks.is_null()) {
    return {};
  }
  if (!blocks.is_array() || blocks.size() != layers.size()) {
    return config.unexpected("block_configs", "an entry for each layer");
  }
  SC_ASSIGN(const uint64_t heads, config.number("num_attention_heads"));
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    const Json& attention = member_of(blocks[layer], "attention");
    if (member_of(attention, "no_op") == true || member_of(attention, "replace_with_linear") == true) {
      layers[layer].type = Stateless;
      continue;
    }
    for (const char* name : {"window_length", "num_sink_tokens", "mamba"}) {
      if (!member_of(attention, name).is_null()) {
        return config.refusal(fmt::format("block_configs gives layer {} a {}", layer, name));
      }
    }
    SC_ASSIGN(const uint64_t group,
              config.with({{"n_heads_in_group", member_of(attention, "n_heads_in_group")}})
                  .number("n_heads_in_group", {}, 1, heads));
    layers[layer].config = layers[layer].config.with({{"num_key_value_heads", heads / group}});
  }
  return {};
}

// A latent has no rotated part beside it in a layer without rope.
Status apply_no_rope_layers(const HfConfig& config, std::vector<HfLayer>& layers) {
  if (!config.has("kv_lora_rank") ||
      !(config.has("no_rope_layers") || config.has("no_rope_layer_interval"))) {
    return {};
  }
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    SC_ASSIGN(const bool rotates, has_rope(config, layer));
    if (!rotates) {
      layers[layer].config = layers[layer].config.with({{"qk_rope_head_dim", 0U}});
    }
  }
  return {};
}

Status apply_sharing(const HfConfig& config, std::vector<HfLayer>& layers) {
  SC_ASSIGN(const uint64_t last_shared, config.number("num_kv_shared_layers", 0, 0, layers.size()));
  const Json& sources = config.at("kv_source_layers");
  if (!sources.is_null() && (!sources.is_array() || sources.size() != layers.size())) {
    return config.unexpected("kv_source_layers", "a layer's number for each layer");
  }
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    if (layer + last_shared >= layers.size() || (!sources.is_null() && sources[layer] != layer)) {
      layers[layer].type = Stateless;
    }
  }
  return {};
}

}  // namespace

Result<std::vector<HfLayer>> hf_layers(const HfConfig& config) {
  SC_ASSIGN(Types types, types_of(config));
  if (config.family().quirk == Quirk::WideFullLayers) {
    types.back() = Full;
  }
  // Makers of models with a pooling indexer call their indexed layers full.
  if (config.has("indexer_compress_ratio") || config.has("index_kpool")) {
    std::ranges::replace(types, Full, Indexed);
  }
  std::vector<HfLayer> layers;
  for (const LayerType type : types) {
    SC_ASSIGN(const Json overrides, overrides_for_type(config, type));
    layers.push_back({type, config.with(overrides)});
  }
  SC_TRY(apply_per_layer_config(config, layers));
  SC_TRY(apply_block_configs(config, layers));
  SC_TRY(apply_no_rope_layers(config, layers));
  SC_TRY(apply_sharing(config, layers));
  return layers;
}

}  // namespace statecache::cli
