// Keyed blocks, through the real daemon.
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "fixture.h"

namespace statecache::test {
namespace {

using Keys = std::vector<std::string>;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

Tensors state_of(const Manifest& manifest, uint64_t tokens, uint32_t seed) {
  return make_state(manifest, make_prompt(tokens, seed));
}

Result<PutResult> put_block(const Client& client, const Manifest& manifest, const std::string& key,
                            uint64_t tokens, uint32_t seed, const std::string& parent = "") {
  const Tensors state = state_of(manifest, tokens, seed);
  const auto sources = sources_of(state);
  const KeyedBlock block{key, parent, tokens, sources};
  const auto results = client.put_blocks(manifest, {&block, 1});
  return results ? Result<PutResult>(results->front()) : results.error();
}

bool holds(const Client& client, const Manifest& manifest, const std::string& key, const Tensors& expected) {
  const auto hits = must(client.get_blocks(manifest, Keys{key}));
  return hits.front().tokens() > 0 && must(read_like(hits.front(), expected)) == expected;
}

void lose_index(Daemon& daemon) {
  daemon.stop();
  std::filesystem::remove_all(daemon.data_dir() + "/index");
  daemon.start();
  daemon.admin("verify");
}

ON_EACH_TRANSPORT(KeyedBlocks);

TEST_P(KeyedBlocks, ABatchComesBackByKeyAfterAKillAndARebuild) {
  const Manifest manifest = dense();
  const std::string odd_key("b\0\xff/..", 6);
  const Tensors first = state_of(manifest, 16, 1);
  const Tensors second = state_of(manifest, 5, 2);
  const auto first_sources = sources_of(first);
  const auto second_sources = sources_of(second);
  const std::vector<KeyedBlock> blocks = {{"a", "", 16, first_sources}, {odd_key, "a", 5, second_sources}};
  EXPECT_EQ(must(client_.put_blocks(manifest, blocks)).back().stored_bytes, 5 * kDenseTokenBytes);

  daemon_.kill();
  daemon_.start();
  for (int round = 0; round < 2; ++round) {
    EXPECT_THAT(must(client_.probe_blocks(manifest, Keys{odd_key, "b", "a"})), ElementsAre(5, 0, 16));
    EXPECT_TRUE(holds(client_, manifest, "a", first));
    EXPECT_TRUE(holds(client_, manifest, odd_key, second));
    lose_index(daemon_);
  }
}

TEST_P(KeyedBlocks, TheFirstWriterWinsAndNoBlockIsExtended) {
  must(put_block(client_, dense(), "a", 8, 1));
  EXPECT_EQ(must(put_block(client_, dense(), "a", 8, 2)).sent_bytes, 0);
  for (const uint64_t tokens : {4, 12}) {
    const auto other = put_block(client_, dense(), "a", tokens, 2);
    ASSERT_FALSE(other);
    EXPECT_THAT(other.error().message, HasSubstr("the key is stored with 8 tokens"));
  }
  EXPECT_TRUE(holds(client_, dense(), "a", state_of(dense(), 8, 1)));
}

TEST_P(KeyedBlocks, ShareNothingWithPromptsOrOtherNamespaces) {
  must(put_block(client_, dense(), "a", 16, 1));
  Prompt zeros{std::vector<uint32_t>(16)};
  zeros.salt = "a";
  EXPECT_EQ(must(client_.probe(dense(), zeros)).matched_tokens, 0);
  ClientOptions options = Daemon::client_options(address());
  options.namespace_name = "other";
  EXPECT_THAT(must(Client(options).probe_blocks(dense(), Keys{"a"})), ElementsAre(0));
}

TEST_P(KeyedBlocks, AreQuantizedAndCarryFixedState) {
  const Manifest manifest = manifest_of(R"(
      {"name": "rows", "role": "rows", "dtype": "f16", "store": "q8_0", "shape": ["prefix_tokens", 64]},
      {"name": "state", "role": "state", "dtype": "f32", "shape": [8]})");
  EXPECT_EQ(must(put_block(client_, manifest, "a", 10, 1)).stored_bytes, 10 * 68 + 32);
  const Tensors expected = state_of(manifest, 10, 1);
  const Tensors actual = must(read_like(must(client_.get_blocks(manifest, Keys{"a"})).front(), expected));
  EXPECT_THAT(actual[0].floats(), ::testing::Pointwise(::testing::FloatNear(0.04F), expected[0].floats()));
  EXPECT_EQ(actual[1], expected[1]);
}

TEST_P(KeyedBlocks, ManyKeysAreAskedForInOneCall) {
  must(put_block(client_, dense(), "2500", 3, 1));
  Keys keys(3000);
  std::ranges::generate(keys, [number = 0]() mutable { return std::to_string(number++); });
  std::vector<uint64_t> expected(keys.size());
  expected[2500] = 3;
  EXPECT_EQ(must(client_.probe_blocks(dense(), keys)), expected);
  EXPECT_EQ(must(client_.get_blocks(dense(), keys))[2500].tokens(), 3);
}

TEST_P(KeyedBlocks, BadInputIsNamed) {
  const auto message = [](const auto& result) { return result ? "" : result.error().message; };
  EXPECT_THAT(message(put_block(client_, dense(), "", 1, 1)), HasSubstr("key has 0 bytes"));
  EXPECT_THAT(message(put_block(client_, dense(), "a", 17, 1)), HasSubstr("block_tokens, 16"));
  EXPECT_THAT(message(put_block(client_, dense(), "a", 1, 1, std::string(1025, 'p'))), HasSubstr("parent"));
  EXPECT_THAT(message(client_.probe_blocks(dense(), Keys{std::string(1025, 'k')})), HasSubstr("1025 bytes"));
  EXPECT_THAT(message(client_.get_blocks(dense(), Keys(4097, "a"))), HasSubstr("4097 keys"));
}

TEST(KeyedBlockEviction, AChainLosesItsTailFirstEvenAfterARebuild) {
  const Manifest manifest =
      manifest_of(R"({"name": "rows", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", 262144]})");
  Daemon daemon({.arguments = {"--capacity", "64MiB"}});
  const Client client = daemon.client();
  const Keys keys = {"0", "1", "2", "3", "4", "5", "6", "7"};
  for (size_t i = 0; i < keys.size(); ++i) {
    must(put_block(client, manifest, keys[i], 16, 1, i == 0 ? "" : keys[i - 1]));
  }
  lose_index(daemon);
  EXPECT_THAT(daemon.admin("set capacity 20MiB"), HasSubstr("true"));
  const auto tokens = must(client.probe_blocks(manifest, keys));
  EXPECT_EQ(tokens.front(), 16);
  EXPECT_EQ(tokens.back(), 0);
  EXPECT_TRUE(std::ranges::is_sorted(tokens, std::greater()));
}

TEST(KeyedBlockDamage, IsFoundAndParentsThatFormACycleCanStillBeCleared) {
  Daemon daemon;
  const Client client = daemon.client();
  must(put_block(client, dense(), "a", 16, 1, "a"));
  const std::string file = daemon.block_files().front();
  must(put_block(client, dense(), "b", 16, 2, "a"));
  std::fstream(file, std::ios::in | std::ios::out | std::ios::binary) << "rot";

  const auto read = read_like(must(client.get_blocks(dense(), Keys{"a"})).front(), state_of(dense(), 16, 1));
  ASSERT_FALSE(read);
  EXPECT_EQ(read.error().code, ErrorCode::Damaged);
  EXPECT_THAT(must(client.probe_blocks(dense(), Keys{"a", "b"})), ElementsAre(0, 16));

  must(put_block(client, dense(), "a", 16, 1, "b"));
  EXPECT_TRUE(holds(client, dense(), "a", state_of(dense(), 16, 1)));
  daemon.admin("clear --all");
  EXPECT_THAT(must(client.probe_blocks(dense(), Keys{"a", "b"})), ElementsAre(0, 0));
}

}  // namespace
}  // namespace statecache::test
