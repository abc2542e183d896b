// `manifest from-hf`. The model suite compares it with transformers itself.
#include "cli/harness.h"
#include "support/must.h"

namespace statecache::test {
namespace {

constexpr std::string_view kSize = R"("num_hidden_layers": 6, "hidden_size": 64, "num_attention_heads": 4)";

std::string config_of(const std::string& type, const std::string& fields = "") {
  return R"({"model_type": ")" + type + R"(", )" + fields + std::string(kSize) + "}";
}

// Such as "bf16 1x2x100x16", at 100 tokens.
std::string describe(const Manifest& manifest, std::string_view name) {
  const uint32_t index = must(manifest.find_tensor(name));
  std::string text(to_string(manifest.tensors()[index].dtype));
  char separator = ' ';
  for (const uint64_t extent : manifest.shape(index, 100)) {
    text += std::exchange(separator, 'x') + std::to_string(extent);
  }
  return text;
}

class FromHf : public CliFixture {
 protected:
  Words line(const std::string& config) const {
    return {"manifest", "from-hf", write("config.json", config), "--weights", "sha256:\"9f"};
  }
  Manifest convert(const std::string& config, const Words& flags = {}) const {
    const ProcessResult result = cli(line(config) + flags);
    EXPECT_EQ(result.status, 0) << result.err;
    return must(Manifest::parse(result.out));
  }
};

TEST_F(FromHf, GroupedQuery) {
  const std::string config = config_of("llama", R"("num_key_value_heads": 2, "torch_dtype": "bfloat16", )");
  const Manifest manifest = convert(config);
  EXPECT_EQ(manifest.tensors().size(), 12U);
  EXPECT_EQ(describe(manifest, "layers.5.value"), "bf16 1x2x100x16");
  EXPECT_EQ(manifest.identity().weights, "sha256:\"9f");
  EXPECT_EQ(describe(convert(config, {"--dtype", "F16"}), "layers.0.key"), "f16 1x2x100x16");
  EXPECT_EQ(convert("\xef\xbb\xbf\r\n" + config + "\r\n"), manifest);
  EXPECT_EQ(must(Manifest::parse(cli_json(line(config)).at("manifest").dump())), manifest);
}

TEST_F(FromHf, ANestedSlidingWindowTakesItsFamilysDefaults) {
  const Manifest manifest =
      convert(R"({"model_type": "gemma3", "dtype": "bfloat16", "text_config": {"sliding_window": 32}})");
  EXPECT_EQ(describe(manifest, "layers.4.key"), "bf16 1x4x31x256");
  EXPECT_EQ(describe(manifest, "layers.5.key"), "bf16 1x4x100x256");
}

TEST_F(FromHf, LatentAndRecurrentState) {
  EXPECT_EQ(describe(convert(config_of("deepseek_v3"), {"--dtype", "f32"}), "layers.0.latent"),
            "f32 1x1x100x512");
  const Manifest hybrid = convert(config_of("qwen3_next", R"("dtype": "bfloat16", )"));
  EXPECT_EQ(describe(hybrid, "layers.0.conv"), "bf16 1x8192x4");
  EXPECT_EQ(describe(hybrid, "layers.0.recurrent"), "f32 1x32x128x128");
  EXPECT_EQ(describe(hybrid, "layers.3.key"), "bf16 1x2x100x256");
  const Manifest mamba = convert(
      config_of("mamba2", R"("dtype": "float16", "num_heads": 8, "time_step_limit": [0.0, Infinity], )"));
  EXPECT_EQ(describe(mamba, "layers.0.recurrent"), "f32 1x8x16x128");
}

TEST_F(FromHf, NeverGuessesADtype) {
  for (const char* fields :
       {"", R"("torch_dtype": null, )", R"("dtype": "auto", )", R"("dtype": {"": "float16"}, )"}) {
    const std::string config = config_of("gpt_oss", fields);
    EXPECT_TRUE(refused(cli(line(config)), 2, "--dtype")) << fields;
    EXPECT_EQ(describe(convert(config, {"--dtype", "bfloat16"}), "layers.1.key"), "bf16 1x8x100x64");
  }
  const Manifest nested = convert(R"({"model_type": "gemma3", "text_config": {"torch_dtype": "float16"}})");
  EXPECT_EQ(describe(nested, "layers.5.key"), "f16 1x4x100x256");
}

TEST_F(FromHf, RopeSettingsArePartOfTheIdentity) {
  const auto with_theta = [&](const std::string& theta) {
    return convert(config_of("llama", R"("dtype": "float16", "rope_theta": )" + theta + ", "));
  };
  EXPECT_EQ(with_theta("1e4"), with_theta("10000"));
  EXPECT_NE(with_theta("500000"), with_theta("10000"));
}

TEST_F(FromHf, AQuantizedCheckpointWithoutADtypeIsBfloat16) {
  const Manifest manifest =
      convert(config_of("gpt_oss", R"("quantization_config": {"quant_method": "mxfp4"}, )"));
  EXPECT_EQ(describe(manifest, "layers.1.key"), "bf16 1x8x100x64");
}

TEST_F(FromHf, KeepsTheIdsOfTheFirstRelease) {
  const std::pair<std::string, std::string_view> cases[] = {
      {config_of("qwen2",
                 R"("dtype": "bfloat16", "rope_theta": 1000000, "dual_chunk_attention_config": {"a": 1}, )"),
       "2a10b25a9078737d61c96da8f95fbbb56756273d3b88c9c2f675d46f580836ad"},
      {config_of("gemma3_text", R"("torch_dtype": "float16", "rope_local_base_freq": 10000, )"),
       "2009c8214b8275b7e50ba1d2731cdd2743406426efb8619417e68aa7da19575f"},
      {config_of("deepseek_v3", R"("dtype": "bfloat16", "rope_scaling": {"type": "yarn", "factor": 40}, )"),
       "f91f487e969cfb66449ca092df4f089838a55f829024bc86f4fc8282c3a2c0f6"},
      {config_of("jamba", R"("dtype": "bfloat16", )"),
       "cd3830c580255bb5cc8eaff287ac8f25180114acc29191748a6c2c6c697169ea"},
  };
  for (const auto& [config, id] : cases) {
    EXPECT_EQ(to_hex(convert(config).id()), id) << config;
  }
}

TEST_F(FromHf, AnUnknownTypeIsDescribedByItsFields) {
  const auto unknown = [&](const std::string& fields) {
    return convert(config_of("novel", fields), {"--dtype", "bf16"});
  };
  EXPECT_EQ(describe(unknown(R"("num_key_value_heads": 2, "n_shared_experts": 1, "sliding_window": 8,
                                "use_sliding_window": false, "kv_lora_rank": null, )"),
                     "layers.5.key"),
            "bf16 1x2x100x16");
  EXPECT_EQ(describe(unknown(R"("kv_lora_rank": 24, "qk_rope_head_dim": 8, "index_head_dim": 12, )"),
                     "layers.2.indexer"),
            "bf16 1x100x12");
  const Manifest mixed = unknown(R"("hybrid_layer_pattern": [0, 1, 1, 1, 1, 0], "sliding_window_size": 8,
      "num_key_value_heads": 1, "swa_num_key_value_heads": 2, "v_head_dim": 10, )");
  EXPECT_EQ(describe(mixed, "layers.0.value"), "bf16 1x1x100x10");
  EXPECT_EQ(describe(mixed, "layers.1.key"), "bf16 1x2x8x16");
  const Manifest lightning = unknown(R"("attn_type_list": [0, 0, 1, 0, 0, 1], )");
  EXPECT_EQ(describe(lightning, "layers.1.recurrent"), "bf16 1x4x16x16");
  EXPECT_EQ(describe(lightning, "layers.2.key"), "bf16 1x4x100x16");
}

TEST_F(FromHf, PrunedLayersHaveNoCache) {
  const Manifest manifest = convert(R"({"model_type": "pruned", "dtype": "float16", "num_hidden_layers": 3,
      "hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": null, "block_configs": [
      {"attention": {"n_heads_in_group": 4}}, {"attention": {"no_op": true}}, {"attention": {"n_heads_in_group": 8}}]})");
  EXPECT_EQ(manifest.tensors().size(), 4U);
  EXPECT_EQ(describe(manifest, "layers.0.key"), "f16 1x2x100x8");
  EXPECT_EQ(describe(manifest, "layers.2.key"), "f16 1x1x100x8");
}

TEST_F(FromHf, PooledHistoryAndItsUnfinishedGroup) {
  const std::string config =
      config_of("deepseek_v4", R"("dtype": "bfloat16", "head_dim": 32, "index_head_dim": 8,
      "sliding_window": 16, "compress_ratios": [0, 4, 128, 0, 0, 0, 0], )");
  const Manifest manifest = convert(config);
  EXPECT_EQ(describe(manifest, "layers.1.key"), "bf16 1x1x15x32");
  EXPECT_EQ(describe(manifest, "layers.1.compressor"), "bf16 1x25x32");
  EXPECT_EQ(describe(manifest, "layers.1.compressor.pending"), "bf16 1x0x128");
  EXPECT_EQ(describe(manifest, "layers.1.indexer.overlap"), "bf16 1x4x32");
  EXPECT_EQ(describe(manifest, "layers.2.compressor"), "bf16 1x0x32");
  EXPECT_EQ(describe(manifest, "layers.2.compressor.pending"), "bf16 1x100x64");
  const Json size = cli_json({"size", write("config.json", config), "--prompt-tokens", "100"});
  EXPECT_EQ(size.at("raw_bytes"), must(manifest.size(100)).raw_bytes);
  // Two empty groups of 4, then 28 more inputs and a row for the group of 128.
  EXPECT_EQ(size.at("engine_bytes"),
            must(manifest.size(100)).raw_bytes + 2UL * (4 * (128 + 32) + 28 * 64 + 32));
}

TEST_F(FromHf, StateNeverCrossesARopeSwitch) {
  const std::string longrope = config_of("phi3", R"("dtype": "bfloat16", "max_position_embeddings": 1000,
      "original_max_position_embeddings": 100, "rope_scaling": {"type": "longrope"}, )");
  const auto at = [&](const std::string& config, const char* tokens) {
    return convert(config, {"--prompt-tokens", tokens});
  };
  EXPECT_TRUE(
      refused(cli(line(longrope)), 2, "past 100 tokens, and so does a prefix's state. Give --prompt-tokens"));
  EXPECT_EQ(at(longrope, "1"), at(longrope, "100"));
  EXPECT_NE(at(longrope, "100"), at(longrope, "101"));
  EXPECT_EQ(at(longrope, "101"), at(longrope, "1000"));

  const std::string fields = R"("dtype": "bfloat16", "max_position_embeddings": 100,
      "rope_scaling": {"type": "dynamic", "alpha": 1000.0}, )";
  const std::string dynamic = config_of("llama", fields);
  EXPECT_EQ(at(dynamic, "100").identity().extra.at("rope_regime"), "up to 100 tokens");
  EXPECT_TRUE(refused(cli(line(dynamic) + Words{"--prompt-tokens", "101"}), 2, "with every length"));
  EXPECT_EQ(cli_json({"size", write("config.json", dynamic), "--prompt-tokens", "101"}).at("raw_bytes"),
            101 * 6 * 2 * 64 * 2);
  EXPECT_FALSE(convert(config_of("hunyuan_v1_dense", fields)).identity().extra.contains("rope_regime"));
}

TEST_F(FromHf, RefusesWhatItCannotDescribe) {
  const std::pair<std::string, std::string_view> cases[] = {
      {config_of("novel", R"("architectures": ["NovelForCausalLM"], "kv_reuse_factor": 2, )"),
       "'novel' ('NovelForCausalLM'): 'kv_reuse_factor' is '2'"},
      {config_of("novel", R"("ssm_state_size": 16, )"), "wrap(model).statecache.manifest"},
      {config_of("novel", R"("use_cla": true, )"), "'use_cla'"},
      {config_of("llama", R"("auto_map": {}, "num_loops": 2, )"), "'num_loops'"},
      {config_of("novel", R"("sliding_window": 8, )"), "which layers slide"},
      {config_of("novel", R"("architectures": ["NovelForMaskedLM"], )"), "causal language model"},
      {config_of("novel", R"("per_layer_config": {"1": {"kv_stride": 2}}, )"), "'kv_stride'"},
      {config_of("novel", R"("per_layer_config": {"6": {}}, )"), "per_layer_config is"},
      {config_of("novel", R"("full_attention_interval": 2, )"), "layer 0 is recurrent"},
      {config_of("gemma4_text", R"("use_bidirectional_attention": "all", )"), "bidirectional"},
      {config_of("gpt2", R"("add_cross_attention": true, )"), "encoder"},
      {config_of("gemma3_text", R"("dtype": "float16", "max_position_embeddings": 9,
          "rope_parameters": {"full_attention": {"rope_type": "dynamic"}}, )"),
       "rope scaling"},
      {config_of("llama", R"("num_key_value_heads": -1, )"), "num_key_value_heads is '-1'"},
      {config_of("llama", R"("layer_types": ["full_attention"], )"), "list of 6 entries"},
      {config_of("llama", R"("dtype": "int8", )"), "dtype is 'int8'"},
      {R"({"model_type": "qwen3", "num_hidden_layers": 1, "layer_types": ["sparse"]})", "'sparse'"},
      {R"({"text_config": )" + config_of("novel") + "}", "no num_key_value_heads"},
      {R"({"model_type": "llama"})", "num_hidden_layers is missing"},
      {config_of("llama", R"("head_dim": NaN, )"), R"(head_dim is '"NaN"')"},
      {"[]", "model_type is missing"},
      {"{", "config.json"},
  };
  for (const auto& [config, problem] : cases) {
    EXPECT_TRUE(refused(cli(line(config)), 2, problem));
  }
}

}  // namespace
}  // namespace statecache::test
