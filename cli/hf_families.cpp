#include "cli/hf_families.h"

namespace statecache::cli {
namespace {

using enum LayerRule;
using enum Mixer;

constexpr std::string_view kSize7B =
    R"("num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32)";
constexpr std::string_view kSizeGemma =
    R"("num_hidden_layers": 26, "hidden_size": 2304, "num_attention_heads": 8)";
constexpr std::string_view kLatent = R"("kv_lora_rank": 512, "qk_rope_head_dim": 64)";

constexpr HfFamily kFamilies[] = {
    {"llama", Uniform, None, "", kSize7B},
    {"mistral", Uniform, None, R"("num_key_value_heads": 8, "sliding_window": 4096)", kSize7B},
    {"mixtral", Uniform, None, R"("num_key_value_heads": 8)", kSize7B},
    {"gemma", Uniform, None, R"("num_key_value_heads": 16, "head_dim": 256)"},
    {"glm4_moe", Uniform, None, R"("num_key_value_heads": 8)"},
    {"gpt2"},
    {"gpt_neox"},
    {"granite"},
    {"olmo2"},
    {"phi3"},
    {"starcoder2", Uniform, None, R"("num_key_value_heads": 2)"},
    {"qwen2", SlidingFrom, None,
     R"("num_key_value_heads": 32, "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28)",
     kSize7B},
    {"qwen3", SlidingFrom, None,
     R"("num_key_value_heads": 32, "head_dim": 128, "use_sliding_window": false, "sliding_window": 4096,
        "max_window_layers": 28)",
     kSize7B},
    {"qwen2_moe", SlidingEven, None,
     R"("num_key_value_heads": 16, "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28)"},
    {"qwen3_moe", Uniform, None,
     R"("num_key_value_heads": 4, "use_sliding_window": false, "sliding_window": 4096)"},
    {"gemma2", SlidingPattern, None,
     R"("num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096, "sliding_window_pattern": 2)",
     kSizeGemma},
    {"gemma3_text", SlidingPattern, None,
     R"("num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096, "sliding_window_pattern": 6)",
     kSizeGemma},
    {"gpt_oss", SlidingPattern, None,
     R"("num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2)"},
    {"cohere2", SlidingPattern, None, R"("sliding_window": 4096, "sliding_window_pattern": 4)"},
    {"olmo3", SlidingPattern, None, R"("sliding_window": 4096, "sliding_window_pattern": 4)"},
    {"deepseek_v2", Uniform, Latent, kLatent},
    {"deepseek_v3", Uniform, Latent, kLatent},
    {"qwen3_next", LinearPattern, GatedDelta, R"("num_key_value_heads": 2, "head_dim": 256)"},
    {"qwen3_5_text", LinearPattern, GatedDelta, R"("num_key_value_heads": 4, "head_dim": 256)"},
    {"qwen3_5_moe_text", LinearPattern, GatedDelta, R"("num_key_value_heads": 2, "head_dim": 256)"},
    {"lfm2", ConvOrList, ShortConv, R"("num_key_value_heads": 8)"},
    {"jamba", AttentionPeriod, Mamba, R"("num_key_value_heads": 8, "mamba_d_state": 16)"},
    {"mamba", Recurrent, Mamba, R"("mamba_d_state": 16)"},
    {"mamba2", Recurrent, Mamba2, R"("mamba_d_state": 128, "mamba_n_groups": 8)"},
    {"bamba", AttentionList, Mamba2, R"("num_key_value_heads": 8, "mamba_d_state": 256)"},
    {"granitemoehybrid", Recurrent, Mamba2, R"("mamba_d_state": 256)"},
    {"falcon_h1", Parallel, Mamba2, R"("num_key_value_heads": 8, "mamba_d_state": 256, "mamba_d_ssm": 1024)"},
};

}  // namespace

std::span<const HfFamily> hf_families() {
  return kFamilies;
}

}  // namespace statecache::cli
