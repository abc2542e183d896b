#include "cli/models/hf_hints.h"

#include <algorithm>
#include <string>

#include "util/text.h"

namespace statecache::cli {
namespace {

// These are looked for in "_" + name + "_", so an underscore marks the start or the end of a word.
constexpr std::string_view kHints[] = {
    // Attention: its heads, its reach, and what it shares or compresses.
    "kv", "_key", "_value_", "head", "query", "_mla_", "_gqa_", "_mqa_", "latent", "lora_rank", "window",
    "sliding", "_swa_", "chunk", "local", "global", "sparse", "_index", "compress", "pool", "share", "_cla_",
    "yoco", "_sink_", "cache", "attention_type", "attn_type", "attention_config", "attn_config",
    "attention_hidden",
    // Recurrent state.
    "conv", "ssm", "mamba", "state", "linear", "recurr", "_lru_", "_rnn_", "rwkv", "delta", "_kda_",
    "lightning", "_mem", "ngram", "mixer",
    // Layers that differ, or run more than once.
    "layer", "block", "pattern", "hybrid", "interval", "period", "_skip_", "loop", "cycle", "_passes_",
    "_ut_",
    // Models that aren't causal, or aren't of text.
    "cross", "encoder", "decoder", "direction", "causal", "_prefix_", "prompt_length", "diffusion",
    "type_vocab", "patch_size", "codebook", "dynamic"};

// Parts of a model that keep no state, and settings that change values but no shapes.
constexpr std::string_view kHarmlessParts[] = {
    "expert",  "_moe_",      "_mlp_",      "_ffn_",   "router",  "swiglu",    "intermediate",
    "_mtp_",   "nextn",      "_lm_head_",  "vision",  "visual",  "image",     "video",
    "audio",   "_vit_",      "adaptor",    "pooling", "_cls_",   "_token_id", "_token_index_",
    "drop",    "_bias_",     "_eps",       "_init",   "norm",    "_loss_",    "scale",
    "scaling", "softcap",    "multiplier", "_alpha_", "_beta_",  "rope",      "_gate_",
    "_act_",   "activation", "_kernels_",  "_dt_",    "_dtype_", "_output_",  "_summary_"};

constexpr std::string_view kHarmlessFields[] = {
    "use_cache", "cache_implementation", "keys_to_ignore_at_inference", "is_decoder", "is_causal",
    "use_bidirectional_attention", "chunk_size_feed_forward", "no_repeat_ngram_size", "ignore_index",
    "decoder_sparse_step", "num_dense_layers", "num_dense_blocks", "num_hash_layers",
    "hidden_size_per_layer_input", "vocab_size_per_layer_input", "attn_res_block_size", "max_window_layers",
    "embd_layer", "pool_type",
    // Queries aren't cached.
    "q_lora_rank", "o_lora_rank", "share_q_dim", "query_pre_attn_scalar", "num_attention_heads_per_layer",
    "num_sliding_attention_heads", "swa_num_attention_heads", "clip_qkv"};

}  // namespace

bool hints_at_cache_structure(std::string_view field) {
  const std::string name = "_" + util::to_lower(field) + "_";
  const auto is_in_name = [&](std::string_view part) { return name.find(part) != std::string::npos; };
  return std::ranges::any_of(kHints, is_in_name) && std::ranges::none_of(kHarmlessParts, is_in_name) &&
         std::ranges::count(kHarmlessFields, field) == 0;
}

}  // namespace statecache::cli
