// Naming a model by its folder, its name in the Hugging Face cache or its GGUF file, and sizing it.
#include <gmock/gmock.h>

#include <filesystem>

#include "cli/harness.h"
#include "support/gguf.h"
#include "support/must.h"
#include "util/sha256.h"

namespace statecache::test {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

// 2 layers of 2 heads of 32 values: 256 values a token.
constexpr std::string_view kConfig =
    R"({"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2})";

std::string weights_in(const std::string& dtype, std::string_view data = "abcd") {
  return safetensors_file(R"({"w": {"dtype": ")" + dtype + R"(", "shape": [2], "data_offsets": [0, 4]}})",
                          data);
}

std::string sha256_of(std::string_view content) {
  return "sha256:" + to_hex(util::Sha256().raw(util::as_bytes(content)).finish());
}

// 4 layers of 4 heads of 16 values.
GgufWriter gguf_of(const std::string& architecture) {
  return GgufWriter(architecture)
      .number("block_count", 4)
      .number("embedding_length", 64)
      .number("attention.head_count", 4);
}

class Models : public CliFixture {
 protected:
  Models() { process_.environment = {"XDG_CACHE_HOME=" + path("cache"), "HF_HUB_CACHE=" + path("hub")}; }

  std::string path(const std::string& name) const { return dir_.path(name); }
  std::string put(const std::string& name, std::string_view content) const {
    fs::create_directories(fs::path(path(name)).parent_path());
    return write(name, content);
  }
  Manifest manifest_of(const std::string& model, const Words& flags = {}) const {
    return must(Manifest::parse(cli_json(Words{"manifest", "from-hf", model} + flags).at("manifest").dump()));
  }
  std::string weights_of(const std::string& model) const { return manifest_of(model).identity().weights; }
  static Words size_line(const std::string& model) { return {"size", model, "--prompt-tokens", "100"}; }
  uint64_t bytes_of(const GgufWriter& gguf) const {
    return cli_json(size_line(put("m.gguf", gguf.bytes()))).at("raw_bytes");
  }
};

TEST_F(Models, AFolderGivesTheDigestAndTheDtype) {
  const std::string config = put("m/config.json", kConfig);
  put("m/model.safetensors", weights_in("F16"));
  put("m/training_args.bin", "not weights");
  const Manifest manifest = manifest_of(path("m"));
  EXPECT_EQ(manifest.identity().weights, sha256_of(weights_in("F16")));
  EXPECT_EQ(manifest.tensors().front().dtype, DType::F16);
  EXPECT_EQ(manifest_of(config), manifest);
  EXPECT_EQ(manifest_of(path("m"), {"--weights", "mine"}).identity().weights, "mine");

  fs::rename(put("m/new", weights_in("F16", "abce")), path("m/model.safetensors"));
  const std::string retrained = weights_of(path("m"));
  EXPECT_NE(retrained, manifest.identity().weights);
  put("m/adapter_model.safetensors", weights_in("F16"));
  EXPECT_NE(weights_of(path("m")), retrained);
}

TEST_F(Models, EveryShardMustBeThere) {
  put("m/config.json", kConfig);
  const Words from_hf = {"manifest", "from-hf", path("m"), "--dtype", "f16"};
  EXPECT_TRUE(refused(cli(from_hf), 2, "--weights is required"));
  put("m/model.safetensors.index.json", R"({"weight_map": []})");
  EXPECT_TRUE(refused(cli(from_hf), 2, "weight_map"));
  put("m/model.safetensors.index.json", R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})");
  put("m/1.safetensors", weights_in("BF16"));
  EXPECT_TRUE(refused(cli(from_hf), 2, "2.safetensors"));
  put("m/2.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_TRUE(refused(cli(from_hf), 2, "Git LFS pointer"));
  put("m/2.safetensors", weights_in("BF16"));
  const std::string first = weights_of(path("m"));
  fs::rename(put("m/new", weights_in("BF16", "abce")), path("m/2.safetensors"));
  EXPECT_NE(weights_of(path("m")), first);
}

TEST_F(Models, ANameIsFoundInTheHubCache) {
  const std::string repository = "hub/models--maker--tiny";
  for (const std::string commit : {"aaaa", "bbbb"}) {
    const fs::path config = put(repository + "/snapshots/" + commit + "/config.json", kConfig);
    fs::create_symlink(put(repository + "/blobs/" + commit, weights_in("F16", commit)),
                       config.parent_path() / "model.safetensors");
  }
  EXPECT_TRUE(refused(cli(size_line("maker/tiny")), 2, "as in NAME@aaaa"));
  put(repository + "/refs/main", "bbbb");
  put(repository + "/refs/old", "aaaa\n");
  EXPECT_EQ(weights_of("maker/tiny"), sha256_of(weights_in("F16", "bbbb")));
  EXPECT_EQ(weights_of(path(repository)), weights_of("maker/tiny@bbbb"));
  EXPECT_EQ(weights_of("maker/tiny@old"), sha256_of(weights_in("F16", "aaaa")));
  EXPECT_TRUE(refused(cli(size_line("tiny")), 2, "did you mean 'maker/tiny'?"));
  EXPECT_TRUE(refused(cli(size_line("maker/other")), 2, "no such model in the Hugging Face cache"));
}

TEST_F(Models, SizeCoversEachStorageSetting) {
  const Words line = {"size", put("llama.json", kConfig), "--prompt-tokens", "1024"};
  const Json size = cli_json(line);
  constexpr uint64_t kGroups = 1024 * 256 / 32;
  EXPECT_EQ(size.at("raw_bytes"), kGroups * 64);
  EXPECT_EQ(size.at("dtype_assumed"), true);
  std::map<std::string, Json> rows;
  for (const Json& row : size.at("storage")) {
    rows[row.at("name")] = row;
  }
  EXPECT_EQ(rows.at("exact").at("stored_bytes"), kGroups * 64);
  EXPECT_EQ(rows.at("q8_0").at("stored_bytes"), kGroups * 34);
  EXPECT_EQ(rows.at("q5_0/q4_0").at("stored_bytes"), kGroups * 20);

  Json manifest = Json::parse(manifest_of(line[1], {"--weights", "w", "--dtype", "bf16"}).to_json());
  manifest["storage"] = {{"cache_type_k", "q5_0"}, {"cache_type_v", "q4_0"}, {"transform", true}};
  EXPECT_EQ(cli_json({"size", "--manifest", put("m.json", manifest.dump()), "--prompt-tokens", "1024"})
                .at("stored_bytes"),
            rows.at("q5_0/q4_0").at("transform_stored_bytes"));

  EXPECT_THAT(cli(line).out, HasSubstr("bf16 (assumed"));
  EXPECT_EQ(cli_json(line + Words{"--dtype", "float32"}).at("raw_bytes"), kGroups * 128);
  EXPECT_TRUE(refused(cli(line + Words{"--manifest", path("m.json")}), 2, "not both"));
  EXPECT_TRUE(refused(cli(size_line(path("m.json"))), 2, "--manifest"));
}

TEST_F(Models, AGgufFileIsSizedAsLlamaCppKeepsIt) {
  constexpr uint64_t kHeadBytes = 2UL * 16 * 2;  // a key and a value
  EXPECT_EQ(bytes_of(gguf_of("llama").number("attention.head_count_kv", 2)), kHeadBytes * 2 * 4 * 100);
  EXPECT_EQ(bytes_of(gguf_of("gemma2").number("attention.sliding_window", 11)),
            kHeadBytes * 4 * (2 * 100 + 2 * 10));
  EXPECT_EQ(bytes_of(gguf_of("novel")
                         .number("attention.sliding_window", 11)
                         .list("attention.sliding_window_pattern", {1, 1, 0, 1})
                         .number("attention.shared_kv_layers", 1)),
            kHeadBytes * 4 * (100 + 2 * 10));
  EXPECT_EQ(bytes_of(gguf_of("deepseek2")
                         .number("attention.head_count_kv", 1)
                         .number("attention.key_length", 40)
                         .number("attention.key_length_mla", 24)),
            4 * 100 * 40 * 2);
  EXPECT_EQ(
      bytes_of(gguf_of("lfm2").list("attention.head_count_kv", {0, 1, 0, 0}).number("shortconv.l_cache", 3)),
      kHeadBytes * 100 + 3UL * 64 * 2 * 4);
}

TEST_F(Models, AGgufModelIsNamedByAllOfItsFiles) {
  const std::string whole = gguf_of("llama").bytes();
  put("one/m.gguf", whole);
  put("one/mmproj-m.gguf", gguf_of("clip").bytes());
  EXPECT_EQ(weights_of(path("one")), sha256_of(whole));
  put("one/other.gguf", whole);
  EXPECT_TRUE(refused(cli(size_line(path("one"))), 2, "name one: m.gguf, other.gguf"));

  put("split/m-00001-of-00002.gguf", gguf_of("llama").number("split.count", 2).bytes());
  EXPECT_TRUE(refused(cli({"manifest", "from-hf", path("split")}), 2, "m-00002-of-00002.gguf"));
  put("split/m-00002-of-00002.gguf", "one");
  const std::string first = weights_of(path("split"));
  put("split/m-00002-of-00002.gguf", "another");
  EXPECT_NE(weights_of(path("split")), first);
}

TEST_F(Models, BadFilesAreRefusedWithTheirFault) {
  const std::string whole = gguf_of("llama").bytes();
  const std::pair<std::string, std::string_view> cases[] = {
      {"<html>", "doesn't start with GGUF"},
      {whole.substr(0, whole.size() - 1), "ends within its metadata"},
      {whole.substr(0, 16) + std::string(8, '\x7f'), "limit of 16384 keys"},
      {GgufWriter("llama").bytes(), "block_count is missing"},
      {gguf_of("llama").number("block_count", 1025).bytes(), "at most 1024 layers"},
      {gguf_of("llama").list("attention.head_count_kv", {1}).bytes(), "for layer 1"},
      {gguf_of("bert").number("attention.causal", 0).bytes(), "bidirectional"},
      {gguf_of("novel").number("attention.sliding_window", 8).bytes(), "which layers slide"},
      {gguf_of("novel").number("attention.indexer.key_length", 8).bytes(),
       "'novel.attention.indexer.key_length'"},
      {gguf_of("rwkv7").number("wkv.head_size", 8).bytes(), "statecache-llama"},
      {gguf_of("clip").bytes(), "projector"},
  };
  for (const auto& [content, problem] : cases) {
    EXPECT_TRUE(refused(cli(size_line(put("bad/m.gguf", content))), 2, problem));
  }
  EXPECT_TRUE(
      refused(cli(size_line(put("w/model.safetensors", weights_in("F16")))), 2, "name the model's folder"));
  EXPECT_TRUE(refused(cli(size_line(path("w"))), 2, "no config.json and no GGUF file"));
  EXPECT_TRUE(refused(cli(size_line(put("big.json", std::string(5 << 20, ' ')))), 2, "limit of 4"));
}

}  // namespace
}  // namespace statecache::test
