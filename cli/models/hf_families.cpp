#include "cli/models/hf_families.h"

#include <string>

namespace statecache::cli {
namespace {

using enum LayerRule;

constexpr std::string_view kSize7B =
    R"("num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32)";
constexpr std::string_view kSizeGemma =
    R"("num_hidden_layers": 26, "hidden_size": 2304, "num_attention_heads": 8)";

constexpr HfFamily kFamilies[] = {
    // A key and a value for each head.
    {"llama", Uniform, "", kSize7B},
    {"gpt2 gpt_neox granite olmo2 phi3", Uniform},
    {"mistral", Uniform, R"("num_key_value_heads": 8, "sliding_window": 4096)", kSize7B},
    {"mixtral", Uniform, R"("num_key_value_heads": 8)", kSize7B},
    {"ministral", Uniform, R"("num_key_value_heads": 8, "sliding_window": 4096)"},
    {"glm4_moe glm4v_moe_text phimoe phi4_multimodal", Uniform, R"("num_key_value_heads": 8)"},
    {"starcoder2 glm4v_text", Uniform, R"("num_key_value_heads": 2)"},
    {"gemma", Uniform, R"("num_key_value_heads": 16, "head_dim": 256)"},
    {"ernie4_5 glm glm4 minicpm5_moe paddleocr_vl_text", Uniform,
     R"("num_key_value_heads": 2, "head_dim": 128)"},
    {"hy_v3 minimax_m2 ministral3 molmo3_text seed_oss solar_open", Uniform,
     R"("num_key_value_heads": 8, "head_dim": 128)"},
    {"qwen3_vl_text", Uniform, R"("num_key_value_heads": 32, "head_dim": 128)", kSize7B},
    {"falcon gpt_bigcode", Uniform, R"("multi_query": true)"},
    {"hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text hunyuan", Uniform, "", "", Quirk::StaticAlphaRope},

    // Windows on some layers.
    {"qwen2", SlidingFrom,
     R"("num_key_value_heads": 32, "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28)",
     kSize7B},
    {"qwen3", SlidingFrom,
     R"("num_key_value_heads": 32, "head_dim": 128, "use_sliding_window": false, "sliding_window": 4096,
        "max_window_layers": 28)",
     kSize7B},
    {"qwen2_vl_text qwen2_5_vl_text", SlidingFrom,
     R"("num_key_value_heads": 8, "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 80)"},
    {"qwen2_moe", SlidingEven,
     R"("num_key_value_heads": 16, "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28)"},
    {"qwen3_moe", Uniform,
     R"("num_key_value_heads": 4, "use_sliding_window": false, "sliding_window": 4096)"},
    {"smollm3", SlidingNoRope, R"("num_key_value_heads": 4, "use_sliding_window": false)"},
    {"gemma2 vaultgemma", SlidingPattern,
     R"("num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096, "sliding_window_pattern": 2)",
     kSizeGemma},
    {"gemma3_text", SlidingPattern,
     R"("num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096, "sliding_window_pattern": 6)",
     kSizeGemma},
    {"gemma3n_text", SlidingPattern,
     R"("num_key_value_heads": 2, "head_dim": 256, "sliding_window": 512, "sliding_window_pattern": 5,
        "num_kv_shared_layers": 15)"},
    {"gemma4_text", SlidingPattern,
     R"("num_key_value_heads": 4, "head_dim": 256, "sliding_window": 512, "sliding_window_pattern": 6)", "",
     Quirk::WideFullLayers},
    {"gemma4_unified_text", SlidingPattern,
     R"("num_key_value_heads": 4, "head_dim": 256, "sliding_window": 1024, "sliding_window_pattern": 6)", "",
     Quirk::WideFullLayers},
    {"gpt_oss", SlidingPattern,
     R"("num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2)"},
    {"cohere2 olmo3 exaone4 exaone_moe", SlidingPattern,
     R"("sliding_window": 4096, "sliding_window_pattern": 4)"},
    {"llama4_text", ChunkedRope,
     R"("num_key_value_heads": 8, "head_dim": 128, "attention_chunk_size": 8192)"},
    {"mimo_v2_flash", Listed,
     R"("num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "sliding_window": 129)", "",
     Quirk::DoubleSlidingHeads},
    {"minimax_m3_vl_text", Listed, R"("num_key_value_heads": 4, "head_dim": 128)"},
    {"step3p5", FromFields, R"("num_key_value_heads": 8, "head_dim": 128)"},

    // Latents, indexers and pooled history.
    {"deepseek_v2 deepseek_v3 glm4_moe_lite", Uniform, R"("kv_lora_rank": 512, "qk_rope_head_dim": 64)"},
    {"deepseek_v32 glm_moe_dsa", Uniform,
     R"("kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128)"},
    {"longcat_flash", Uniform, R"("kv_lora_rank": 512, "qk_rope_head_dim": 64)", "", Quirk::TwoAttentions},
    {"deepseek_v4", Listed,
     R"("num_key_value_heads": 1, "head_dim": 512, "sliding_window": 128, "index_head_dim": 128)"},

    // Recurrent state.
    {"qwen3_next qwen3_5_moe_text", LinearPattern,
     R"("num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 32)"},
    {"qwen3_5_text", LinearPattern,
     R"("num_key_value_heads": 4, "head_dim": 256, "linear_num_value_heads": 32)"},
    {"qwen4_text qwen4_moe_text qwen4_exp_text", LinearPattern,
     R"("num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 32, "indexer_head_dim": 256,
        "indexer_compress_ratio": 4)"},
    {"minimax", Listed, R"("num_key_value_heads": 8)", "", Quirk::Lightning},
    {"lfm2 lfm2_moe", ConvOrList, R"("num_key_value_heads": 8, "conv_L_cache": 3)"},
    {"jamba", AttentionPeriod, R"("num_key_value_heads": 8, "mamba_d_state": 16)"},
    {"mamba falcon_mamba", Recurrent, R"("mamba_d_state": 16)"},
    {"mamba2", Recurrent, R"("mamba_d_state": 128, "mamba_n_groups": 8, "mamba_n_heads": 128)"},
    {"bamba", AttentionList, R"("num_key_value_heads": 8, "mamba_d_state": 256, "mamba_n_heads": 128)"},
    {"granitemoehybrid", Recurrent, R"("mamba_d_state": 256, "mamba_n_heads": 128)"},
    {"falcon_h1", Parallel,
     R"("num_key_value_heads": 8, "mamba_d_state": 256, "mamba_d_ssm": 1024, "mamba_n_heads": 128)"},
    {"nemotron_h", Listed,
     R"("num_key_value_heads": 8, "head_dim": 128, "mamba_d_state": 128, "mamba_n_groups": 8,
        "mamba_n_heads": 128, "mamba_head_dim": 64)"},
};

constexpr std::pair<std::string_view, std::string_view> kRefused[] = {
    {"paligemma pi0 pi05 git diffusion_gemma diffusion_gemma_text bert-generation dream llada llada2_moe",
     "its attention is bidirectional, so a prefix's state depends on what follows"},
    {"dots3_note dots3_note_text", "its indexer's keys have a dtype that the config doesn't specify"},
    {"t5gemma2_text", "it is an encoder"},
    {"openai-gpt", "it keeps no cache"},
};

bool is_among(std::string_view type, std::string_view types) {
  return type.find(' ') == std::string_view::npos &&
         (" " + std::string(types) + " ").find(" " + std::string(type) + " ") != std::string::npos;
}

}  // namespace

const HfFamily& hf_family(std::string_view type) {
  static constexpr HfFamily kUnknown;
  for (const HfFamily& family : kFamilies) {
    if (is_among(type, family.types) || is_among(std::string(type) + "_text", family.types)) {
      return family;
    }
  }
  return kUnknown;
}

std::string_view why_hf_type_is_refused(std::string_view type) {
  for (const auto& [types, reason] : kRefused) {
    if (is_among(type, types)) {
      return reason;
    }
  }
  return "";
}

}  // namespace statecache::cli
