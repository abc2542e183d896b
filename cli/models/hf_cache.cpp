#include "cli/models/hf_cache.h"

#include <algorithm>

#include "cli/models/hf_layers.h"
#include "cli/models/hf_rope.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using Json = nlohmann::json;

CacheTensors operator+(CacheTensors left, const CacheTensors& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

Result<uint64_t> head_size(const HfConfig& config) {
  if (config.has("head_dim")) {
    config.ignore({"num_attention_heads"});
    return config.number("head_dim");
  }
  SC_ASSIGN(const uint64_t heads, config.number("num_attention_heads"));
  SC_ASSIGN(const uint64_t hidden, config.number("hidden_size", {}, heads));
  return hidden / heads;
}

// transformers keeps the latent where other models have keys, and the rotated part where they have values.
Result<CacheTensors> latent_attention(const HfConfig& config, uint64_t window) {
  config.ignore({"num_attention_heads", "num_key_value_heads", "head_dim", "q_head_dim", "qk_head_dim",
                 "v_head_dim", "use_mla", "mla_use_nope", "qk_nope_head_dim"});
  SC_ASSIGN(const uint64_t rank, config.number("kv_lora_rank"));
  SC_ASSIGN(const uint64_t rope_size, config.number("qk_rope_head_dim", {}, 0));
  CacheTensors tensors = {{"latent", Role::Rows, {{1}, kTokenAxis, {rank}}, window}};
  if (rope_size > 0) {
    tensors.push_back({"rope", Role::Rows, {{1}, kTokenAxis, {rope_size}}, window});
  }
  return tensors;
}

Result<CacheTensors> attention(const HfConfig& config, std::string_view window_field = "") {
  SC_ASSIGN(const uint64_t window, window_field.empty() ? 0 : config.number(window_field));
  if (config.has("kv_lora_rank")) {
    return latent_attention(config, window);
  }
  SC_ASSIGN(const uint64_t heads, config.number("num_attention_heads"));
  SC_ASSIGN(uint64_t kv_heads, config.number("num_key_value_heads", heads));
  const bool has_groups = config.at("new_decoder_architecture") == true;
  if (config.at("multi_query") == true && !has_groups) {
    kv_heads = 1;
  }
  SC_ASSIGN(const uint64_t key_size, head_size(config));
  SC_ASSIGN(const uint64_t value_size, config.number("v_head_dim", key_size));
  return CacheTensors{{"key", Role::Key, {{kv_heads}, kTokenAxis, {key_size}}, window},
                      {"value", Role::Value, {{kv_heads}, kTokenAxis, {value_size}}, window}};
}

// A row for each whole group of tokens, and the inputs of the group that isn't whole yet. Where groups
// overlap, the next one also pools the inputs of the last whole one.
CacheTensors pooled(const std::string& name, uint64_t group, uint64_t row_size, uint64_t input_size,
                    bool overlaps = false) {
  CacheTensors tensors = {
      {name, Role::Rows, {{group, CacheAxis::Kind::Groups}, {row_size}}},
      {name + ".pending", Role::State, {{group, CacheAxis::Kind::UnfinishedGroup}, {input_size}}}};
  if (overlaps) {
    tensors.push_back({name + ".overlap", Role::State, {{group}, {input_size}}});
  }
  return tensors;
}

// Other layers attend to the tokens that an earlier layer's indexer picked.
Result<bool> has_own_indexer(const HfConfig& config, uint64_t layer) {
  config.ignore({"index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"});
  for (const char* name : {"indexer_types", "index_topk_pattern"}) {
    const Json& list = config.at(name);
    if (list.is_null()) {
      continue;
    }
    const std::string letters = word_of(list);
    const std::string type = list.is_array() && layer < list.size()
                                 ? word_of(list[layer])
                                 : letters.substr(std::min<size_t>(layer, letters.size()), 1);
    if (type != "full" && type != "f" && type != "shared" && type != "s") {
      return config.unexpected(name, "full or shared for each layer");
    }
    return type.front() == 'f';
  }
  SC_ASSIGN(const uint64_t period, config.number("index_topk_freq", 1, 0));
  SC_ASSIGN(const uint64_t offset, config.number("index_skip_topk_offset", 2, 0));
  return period <= 1 || layer < offset || (layer + 1 - offset) % period == 0;
}

Result<CacheTensors> indexer(const HfConfig& config, uint64_t layer) {
  // These are about the queries, and how many tokens they pick.
  config.ignore({"index_n_heads", "index_topk", "index_topk_blocks", "index_block_size", "index_local_blocks",
                 "index_kpool_always_select_tail", "indexer_n_heads", "indexer_budget"});
  if (config.has("indexer_compress_ratio")) {
    SC_TRY(config.number("indexer_kv_heads", 1, 1, 1));
    SC_ASSIGN(const uint64_t group, config.number("indexer_compress_ratio"));
    SC_ASSIGN(const uint64_t size, config.number("indexer_head_dim"));
    SC_ASSIGN(const uint64_t head, head_size(config));
    SC_ASSIGN(const uint64_t rotated, rotated_size(config, head));
    return pooled("indexer", group, size, size + 2 * rotated);  // a key, and its position's cosines and sines
  }
  constexpr std::string_view kNestedSize = "sparse_attention_config.sparse_index_dim";
  SC_ASSIGN(const uint64_t size, config.number(config.has(kNestedSize) ? kNestedSize : "index_head_dim"));
  SC_ASSIGN(const uint64_t group, config.number("index_kpool", 0));
  SC_ASSIGN(const bool is_own, has_own_indexer(config, layer));
  if (!is_own) {
    return CacheTensors{};
  }
  return group > 0 ? pooled("indexer", group, size, 2 * size)  // a key and a gate
                   : CacheTensors{{"indexer", Role::Rows, {kTokenAxis, {size}}}};
}

// Each token gives a value and a gate: two of each where groups overlap, since it then counts in two.
Result<CacheTensors> compressor(const HfConfig& config, bool is_sparse) {
  config.ignore({"index_n_heads", "index_topk", "index_head_dim", "compress_rate_csa", "compress_rate_hca"});
  SC_ASSIGN(const uint64_t size, head_size(config));
  SC_ASSIGN(const uint64_t rate, is_sparse
                                     ? config.number("compress_rates.compressed_sparse_attention", 4)
                                     : config.number("compress_rates.heavily_compressed_attention", 128));
  SC_ASSIGN(const uint64_t group, config.number(is_sparse ? "compress_rate_csa" : "compress_rate_hca", rate));
  if (!is_sparse) {
    return pooled("compressor", group, size, 2 * size);
  }
  SC_ASSIGN(const uint64_t index_size, config.number("index_head_dim"));
  return pooled("compressor", group, size, 4 * size, true) +
         pooled("indexer", group, index_size, 4 * index_size, true);
}

CacheTensors conv_and_recurrent(uint64_t channels, uint64_t kernel, std::vector<CacheAxis> state) {
  return {{"conv", Role::State, {{channels}, {kernel}}},
          {.name = "recurrent", .axes = std::move(state), .dtype = DType::F32}};
}

Result<CacheTensors> gated_delta(const HfConfig& config) {
  config.ignore({"linear_a_log_min", "linear_a_log_max", "linear_allow_neg_eigval"});
  SC_ASSIGN(const uint64_t kernel, config.number("linear_conv_kernel_dim", 4));
  SC_ASSIGN(const uint64_t key_heads, config.number("linear_num_key_heads", 16));
  SC_ASSIGN(const uint64_t value_heads, config.number("linear_num_value_heads"));
  SC_ASSIGN(const uint64_t key_size, config.number("linear_key_head_dim", 128));
  SC_ASSIGN(const uint64_t value_size, config.number("linear_value_head_dim", 128));
  return conv_and_recurrent(2 * key_heads * key_size + value_heads * value_size, kernel,
                            {{value_heads}, {key_size}, {value_size}});
}

Result<CacheTensors> kimi_delta(const HfConfig& config) {
  config.ignore({"linear_lower_bound", "kda_lower_bound", "short_conv_kernel_size"});
  const auto either = [&](const std::string& nested, std::string_view flat) {
    config.ignore({flat});
    const std::string name = "linear_attn_config." + nested;
    return config.number(config.has(name) ? name : flat);
  };
  SC_ASSIGN(const uint64_t heads, either("num_heads", "linear_num_heads"));
  SC_ASSIGN(const uint64_t size, either("head_dim", "linear_head_dim"));
  SC_ASSIGN(const uint64_t kernel, either("short_conv_kernel_size", "linear_conv_kernel_dim"));
  return conv_and_recurrent(3 * heads * size, kernel, {{heads}, {size}, {size}});
}

Result<CacheTensors> mamba(const HfConfig& config) {
  config.ignore({"chunk_size", "mamba_chunk_size", "mamba_d_head", "use_mambapy"});
  SC_ASSIGN(const uint64_t hidden, config.number("hidden_size"));
  SC_ASSIGN(const uint64_t expand, config.number("mamba_expand", 2));
  SC_ASSIGN(uint64_t inner, config.number("mamba_d_ssm", expand * hidden));
  SC_ASSIGN(const uint64_t kernel, config.number("mamba_d_conv", 4));
  SC_ASSIGN(const uint64_t state, config.number("mamba_d_state"));
  if (!config.has("mamba_n_heads")) {
    // Falcon-Mamba's `expand` is out of date. In a model without attention this field is the mixer's size.
    if (config.family().rule == LayerRule::Recurrent) {
      SC_ASSIGN(inner, config.number("intermediate_size", inner));
    }
    return conv_and_recurrent(inner, kernel, {{inner}, {state}});
  }
  SC_ASSIGN(const uint64_t groups, config.number("mamba_n_groups", 1));
  SC_ASSIGN(const uint64_t heads, config.number("mamba_n_heads"));
  if (config.has("mamba_head_dim")) {
    SC_ASSIGN(const uint64_t size, config.number("mamba_head_dim"));
    inner = heads * size;
  }
  if (inner % heads != 0) {
    return util::invalid("the mixer's {} channels don't divide into {} heads", inner, heads);
  }
  return conv_and_recurrent(inner + 2 * groups * state, kernel, {{heads}, {inner / heads}, {state}});
}

Result<CacheTensors> lightning(const HfConfig& config) {
  config.ignore({"block_size"});
  SC_ASSIGN(const uint64_t heads, config.number("num_attention_heads"));
  SC_ASSIGN(const uint64_t size, head_size(config));
  return CacheTensors{{"recurrent", Role::State, {{heads}, {size}, {size}}}};
}

// The mixer is the one whose sizes the config gives.
Result<CacheTensors> recurrent(const HfConfig& config, uint64_t layer) {
  if (config.has("linear_attn_config") || config.has("linear_num_heads")) {
    return kimi_delta(config);
  }
  if (config.has("linear_num_value_heads")) {
    return gated_delta(config);
  }
  if (config.has("mamba_d_state")) {
    return mamba(config);
  }
  if (config.has("conv_L_cache")) {
    config.ignore({"conv_dim", "conv_dim_out", "block_dim", "block_ff_dim", "block_multiple_of",
                   "block_auto_adjust_ff_dim", "mamba_n_heads"});
    SC_ASSIGN(const uint64_t hidden, config.number("hidden_size"));
    SC_ASSIGN(const uint64_t kernel, config.number("conv_L_cache"));
    return CacheTensors{{"conv", Role::State, {{hidden}, {kernel}}}};
  }
  if (config.family().quirk == Quirk::Lightning || config.has("attn_type_list")) {
    return lightning(config);
  }
  return config.refusal(
      fmt::format("layer {} is recurrent, and statecache knows no field that gives its state's size", layer));
}

// Some layers embed the latest n-grams, and keep those tokens and a convolution over the embeddings.
Result<CacheTensors> ngram_embedding(const HfConfig& config, uint64_t layer) {
  const Json& numbers = config.at("ple_layer_ids");
  if (!numbers.is_array() || std::find(numbers.begin(), numbers.end(), layer + 1) == numbers.end()) {
    return CacheTensors{};
  }
  config.ignore({"heads_per_ngram", "split_ngram_parts", "ngram_vocab_size_base", "number_of_conv_states"});
  SC_ASSIGN(const uint64_t hidden, config.number("hidden_size"));
  SC_ASSIGN(const uint64_t streams, config.number("hc_count", 4));
  SC_ASSIGN(const uint64_t kernel, config.number("ple_conv_kernel_size", 4, 2));
  SC_ASSIGN(const uint64_t ngram, config.number("ngram_size", 3, 2));
  return CacheTensors{{"conv.1", Role::State, {{streams * hidden}, {(kernel - 1) * ngram}}},
                      {.name = "conv.2", .axes = {{ngram - 1}}, .dtype = DType::I64}};
}

Result<CacheTensors> both(const Result<CacheTensors>& first, const Result<CacheTensors>& second) {
  if (!first || !second) {
    return first ? second : first;
  }
  return *first + *second;
}

Result<CacheTensors> tensors_of(const HfLayer& layer, uint64_t number) {
  const HfConfig& config = layer.config;
  switch (layer.type) {
    case LayerType::Full:
      return attention(config);
    case LayerType::Sliding:
      return attention(config, "sliding_window");
    case LayerType::Chunked:
      return attention(config, "attention_chunk_size");
    case LayerType::Indexed:
      return both(attention(config), indexer(config, number));
    case LayerType::CompressedSparse:
    case LayerType::HeavilyCompressed:
      return both(attention(config, "sliding_window"),
                  compressor(config, layer.type == LayerType::CompressedSparse));
    case LayerType::Recurrent:
      return both(recurrent(config, number), ngram_embedding(config, number));
    case LayerType::Parallel:
      return both(attention(config), recurrent(config, number));
    case LayerType::Stateless:
      break;
  }
  return CacheTensors{};
}

Result<std::optional<DType>> dtype_of(const HfConfig& config) {
  const Json& named = config.at("dtype");
  if (named.is_null() || named == "auto") {
    // Checkpoints in these formats, such as gpt-oss's, leave the field out and compute in bfloat16.
    const std::string method = word_of(config.at("quantization_config.quant_method"));
    return method == "mxfp4" || method == "fp8" ? std::optional(DType::BF16) : std::nullopt;
  }
  const auto dtype = parse_hf_dtype("dtype", named.is_string() ? word_of(named) : json_text(named));
  if (!dtype) {
    return util::invalid("{}; name the one that the model runs in, as in --dtype bfloat16",
                         dtype.error().message);
  }
  return std::optional(*dtype);
}

}  // namespace

Result<DType> parse_hf_dtype(std::string_view place, std::string_view name) {
  static const std::map<std::string, DType> kDTypes = {{"bf16", DType::BF16}, {"bfloat16", DType::BF16},
                                                       {"f16", DType::F16},   {"float16", DType::F16},
                                                       {"f32", DType::F32},   {"float32", DType::F32}};
  const std::string lower = util::to_lower(name);
  const auto found = kDTypes.find(lower.substr(lower.starts_with("torch.") ? 6 : 0));
  if (found == kDTypes.end()) {
    return util::invalid("{} is {}; expected bfloat16, float16 or float32", place, util::quote(name));
  }
  return found->second;
}

Result<CacheLayout> hf_cache_layout(std::string_view config_text, std::optional<DType> dtype) {
  SC_ASSIGN(const HfConfig config, HfConfig::parse(config_text));
  SC_ASSIGN(const std::vector<HfLayer> layers, hf_layers(config));
  CacheLayout layout = {.model_type = config.model_type(), .engine = "transformers", .dtype = dtype};
  for (const HfLayer& layer : layers) {
    SC_ASSIGN(CacheTensors tensors, tensors_of(layer, layout.layers.size()));
    layout.layers.push_back(std::move(tensors));
  }
  if (std::ranges::all_of(layout.layers, &CacheTensors::empty)) {
    return config.refusal("none of its layers has a cache of its own");
  }
  for (const HfLayer& layer : layers) {
    SC_TRY(layer.config.check_layer_accounted_for());
  }
  SC_TRY(config.check_all_accounted_for());
  layout.extra = rope_settings(config);
  SC_ASSIGN(layout.rope_switch, rope_switch(config));
  if (!dtype) {
    SC_ASSIGN(layout.dtype, dtype_of(config));
  }
  return layout;
}

}  // namespace statecache::cli
