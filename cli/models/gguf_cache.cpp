#include "cli/models/gguf_cache.h"

#include <algorithm>

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using model_files::GgufMetadata;
using model_files::GgufValue;

constexpr size_t kMaxNameBytes = 100;

// In each run of this many layers the last is full and the others slide, unless the file says otherwise. With
// 1, llama.cpp ignores the file's window.
constexpr std::pair<std::string_view, uint64_t> kSlidingPeriods[] = {
    {"gemma2", 2}, {"gemma3", 6}, {"gemma3n", 5}, {"gpt-oss", 2}, {"cohere2", 4}, {"olmo2", 4},
    {"llama4", 4}, {"llama", 1},  {"phi3", 1},    {"phimoe", 1},  {"qwen2", 1},   {"qwen3", 1}};

// The keys that the code below reads, and those that change no shape. Only whole words are compared.
constexpr std::string_view kKnownAttentionKeys =
    " head_count head_count_kv key_length value_length key_length_swa value_length_swa key_length_mla"
    " value_length_mla kv_lora_rank q_lora_rank sliding_window sliding_window_pattern shared_kv_layers causal"
    " layer_norm_epsilon layer_norm_rms_epsilon max_alibi_bias clamp_kqv scale output_scale value_scale"
    " temperature_length temperature_scale ";
// Other keys under the architecture's name that bring state of their own.
constexpr std::string_view kUnknownParts[] = {"wkv.",  "token_shift", "decoder_", "compress", "indexer",
                                              "ngram", "loop",        "conv",     "recurrent"};

// The keys under the architecture's name. It borrows the metadata.
class GgufModel {
 public:
  explicit GgufModel(const GgufMetadata& metadata) : metadata_(metadata), name_(metadata.architecture()) {}

  Result<CacheLayout> layout() const {
    if (name_.empty() || name_.size() > kMaxNameBytes) {
      return util::invalid("general.architecture is missing or too long; is this a model?");
    }
    if (name_ == "clip" || metadata_.text("general.type") == "adapter") {
      return util::invalid("this is a projector or an adapter; name the language model's file");
    }
    SC_TRY(check_all_accounted_for());
    SC_ASSIGN(const uint64_t blocks, number("block_count", 0));
    SC_ASSIGN(const uint64_t predictors, number("nextn_predict_layers", 0, 0));
    SC_ASSIGN(const uint64_t shared, shared_layers(blocks));
    if (blocks > kMaxModelLayers || predictors + shared >= blocks) {
      return util::invalid("block_count is {}; expected at most {} layers, and one with a cache", blocks,
                           kMaxModelLayers);
    }
    CacheLayout layout = {.model_type = util::printable(name_), .engine = "llama.cpp", .dtype = DType::F16};
    for (uint64_t layer = 0; layer < blocks - predictors - shared; ++layer) {
      SC_ASSIGN(CacheTensors tensors, tensors_of(layer));
      layout.layers.push_back(std::move(tensors));
    }
    if (has_longrope()) {
      layout.rope_switch = RopeSwitch{.tokens = metadata_.original_context()};
    }
    return layout;
  }

 private:
  const GgufValue* find(std::string_view key) const {
    const auto found = metadata_.values.find(fmt::format("{}.{}", name_, key));
    return found == metadata_.values.end() ? nullptr : &found->second;
  }
  bool has(std::string_view key) const { return find(key) != nullptr; }

  // A key may hold one number for all layers, or a list.
  Result<uint64_t> number(std::string_view key, uint64_t layer, std::optional<uint64_t> fallback = {}) const {
    const GgufValue* value = find(key);
    if (value == nullptr) {
      return fallback ? Result<uint64_t>(*fallback) : refusal(fmt::format("{} is missing", key));
    }
    const uint64_t index = value->is_list ? layer : 0;
    if (index >= value->numbers.size() || value->numbers[index] > kMaxModelExtent) {
      return util::invalid("{} has no whole number up to {} for layer {}", key, kMaxModelExtent, layer);
    }
    return value->numbers[index];
  }

  Error refusal(std::string_view reason) const {
    return cannot_describe("the GGUF architecture " + util::quote(name_), reason,
                           "run it behind statecache-llama, which takes the layout from the server");
  }

  Status check_all_accounted_for() const {
    SC_ASSIGN(const uint64_t is_causal, number("attention.causal", 0, 1));
    if (is_causal == 0) {
      return refusal("its attention is bidirectional, so a prefix's state depends on what follows");
    }
    constexpr std::string_view kAttention = "attention.";
    for (const auto& [whole_key, value] : metadata_.values) {
      if (!whole_key.starts_with(name_ + ".")) {
        continue;
      }
      const std::string key = whole_key.substr(name_.size() + 1);
      const auto is_in_key = [&](std::string_view part) { return key.find(part) != std::string::npos; };
      const bool is_known =
          key.starts_with(kAttention)
              ? kKnownAttentionKeys.find(" " + key.substr(kAttention.size()) + " ") != std::string::npos
              : key == "ssm.conv_kernel" || key == "shortconv.l_cache" ||
                    std::ranges::none_of(kUnknownParts, is_in_key);
      if (!is_known) {
        return refusal(fmt::format("{} may change the cache in a way that statecache doesn't know",
                                   util::quote(whole_key)));
      }
    }
    return {};
  }

  // The last layers, which read earlier ones' caches. For Gemma 3n llama.cpp doesn't ask the file.
  Result<uint64_t> shared_layers(uint64_t blocks) const {
    constexpr uint64_t kGemma3nOwnLayers = 20;
    return name_ == "gemma3n" ? blocks - std::min(blocks, kGemma3nOwnLayers)
                              : number("attention.shared_kv_layers", 0, 0);
  }

  // The two sets of factors are tensors, so only the architecture or the scaling type tells.
  bool has_longrope() const {
    const uint64_t original = metadata_.original_context();
    return original > 0 && original < metadata_.number(name_ + ".context_length") &&
           (name_.starts_with("phi") || name_.starts_with("minicpm") ||
            metadata_.text(name_ + ".rope.scaling.type") == "longrope");
  }

  // 0 for a layer with full attention.
  Result<uint64_t> window_of(uint64_t layer) const {
    constexpr std::string_view kPattern = "attention.sliding_window_pattern";
    SC_ASSIGN(const uint64_t stated, number("attention.sliding_window", layer, 1));
    const uint64_t window = stated == 0 ? 0 : metadata_.sliding_window();
    if (window == 0) {
      return 0;
    }
    const auto* built_in =
        std::ranges::find(kSlidingPeriods, name_, &std::pair<std::string_view, uint64_t>::first);
    const bool is_known = built_in != std::end(kSlidingPeriods);
    const bool is_list = has(kPattern) && find(kPattern)->is_list;
    // In other architectures a period may start with the full layer.
    if (!is_known && !is_list) {
      return refusal("it has a sliding window, and no list says which layers slide");
    }
    SC_ASSIGN(const uint64_t pattern, number(kPattern, layer, is_known ? built_in->second : 0));
    const bool slides = is_list ? pattern != 0 : pattern == 0 || (layer + 1) % pattern != 0;
    return slides ? window : 0;
  }

  Result<CacheTensors> attention(uint64_t layer, uint64_t heads, uint64_t kv_heads) const {
    SC_ASSIGN(const uint64_t window, window_of(layer));
    SC_ASSIGN(const uint64_t hidden, number("embedding_length", layer));
    const auto size = [&](const std::string& key) {
      return number(window > 0 && has(key + "_swa") ? key + "_swa" : key, layer,
                    hidden / std::max<uint64_t>(heads, 1));
    };
    SC_ASSIGN(const uint64_t key_size, size("attention.key_length"));
    SC_ASSIGN(const uint64_t value_size, size("attention.value_length"));
    CacheTensors tensors = {{"key", Role::Key, {kTokenAxis, {kv_heads * key_size}}, window}};
    // A latent serves as both.
    if (!has("attention.key_length_mla")) {
      tensors.push_back({"value", Role::Value, {kTokenAxis, {kv_heads * value_size}}, window});
    }
    return tensors;
  }

  // llama.cpp keeps all of it in f32, and one input less than a convolution takes.
  Result<CacheTensors> recurrent(uint64_t layer, uint64_t heads) const {
    const auto state = [](const char* name, std::vector<CacheAxis> axes) {
      return CacheTensor{.name = name, .axes = std::move(axes), .dtype = DType::F32};
    };
    const bool is_short = has("shortconv.l_cache");
    SC_ASSIGN(const uint64_t kernel, number(is_short ? "shortconv.l_cache" : "ssm.conv_kernel", layer));
    const uint64_t inputs = std::max<uint64_t>(kernel, 1) - 1;
    if (is_short) {
      SC_ASSIGN(const uint64_t hidden, number("embedding_length", layer));
      return CacheTensors{state("conv", {{hidden}, {inputs}})};
    }
    if (has("kda.head_dim")) {
      SC_ASSIGN(const uint64_t size, number("kda.head_dim", layer));
      return CacheTensors{state("conv", {{3 * heads * size}, {inputs}}),
                          state("recurrent", {{heads}, {size}, {size}})};
    }
    SC_ASSIGN(const uint64_t inner, number("ssm.inner_size", layer));
    SC_ASSIGN(const uint64_t size, number("ssm.state_size", layer));
    SC_ASSIGN(const uint64_t groups, number("ssm.group_count", layer, 0));
    return CacheTensors{state("conv", {{inner + 2 * groups * size}, {inputs}}),
                        state("recurrent", {{inner}, {size}})};
  }

  Result<CacheTensors> tensors_of(uint64_t layer) const {
    SC_ASSIGN(const uint64_t heads, number("attention.head_count", layer));
    SC_ASSIGN(const uint64_t kv_heads, number("attention.head_count_kv", layer, heads));
    SC_ASSIGN(const uint64_t period, number("full_attention_interval", layer,
                                            name_ == "qwen3next" || name_.starts_with("qwen35") ? 4 : 1));
    const bool attends = kv_heads > 0 && (period <= 1 || (layer + 1) % period == 0);
    SC_ASSIGN(const uint64_t feed_forward, number("feed_forward_length", layer, 0));
    // In Nemotron-H a layer is one of attention, a mixer and a feed-forward network.
    const bool has_mixer = (has("ssm.conv_kernel") || has("shortconv.l_cache")) &&
                           (!attends || name_ == "falcon-h1") &&
                           !(name_.starts_with("nemotron_h") && feed_forward > 0);
    SC_ASSIGN(CacheTensors tensors, attends ? attention(layer, heads, kv_heads) : CacheTensors{});
    SC_ASSIGN(const CacheTensors state, has_mixer ? recurrent(layer, heads) : CacheTensors{});
    tensors.insert(tensors.end(), state.begin(), state.end());
    return tensors;
  }

  const GgufMetadata& metadata_;
  std::string name_;
};

}  // namespace

Result<CacheLayout> gguf_cache_layout(const GgufMetadata& metadata) {
  return GgufModel(metadata).layout();
}

}  // namespace statecache::cli
