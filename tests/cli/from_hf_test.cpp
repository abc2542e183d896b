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

TEST_F(FromHf, RefusesWhatItCannotDescribe) {
  const std::pair<std::string, std::string_view> cases[] = {
      {config_of("rwkv", R"("architectures": ["RwkvForCausalLM"], )"), "'rwkv' ('RwkvForCausalLM')"},
      {config_of("gpt2", R"("add_cross_attention": true, )"), "encoder"},
      {config_of("phi3", R"("rope_scaling": {"type": "longrope"}, )"), "rope scaling"},
      {config_of("gemma3_text", R"("rope_parameters": {"full_attention": {"rope_type": "dynamic"}}, )"),
       "rope scaling"},
      {config_of("llama", R"("num_key_value_heads": -1, )"), "num_key_value_heads is '-1'"},
      {config_of("llama", R"("layer_types": ["full_attention"], )"), "list of 6 entries"},
      {config_of("llama", R"("dtype": "int8", )"), "dtype is 'int8'"},
      {R"({"model_type": "qwen3", "num_hidden_layers": 1, "layer_types": ["sparse"]})", "'sparse'"},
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
