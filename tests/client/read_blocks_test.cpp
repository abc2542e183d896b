// Reads of many hits in one call, through the real daemon.
#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "client/fixture.h"
#include "util/unique_fd.h"

namespace statecache::test {
namespace {

// 128 KiB a block, which is too much to come with the lookup.
Manifest paged(std::string_view fields = R"("block_tokens": 128,)") {
  return manifest_of(kDenseTensors, fields);
}

// Blocks that are stored one by one, and so each in a file of its own.
class Blocks {
 public:
  explicit Blocks(Client client) : client_(std::move(client)) {}

  void add(const Manifest& manifest, uint64_t tokens) {
    const auto seed = static_cast<uint32_t>(hits.size());
    const Tensors state = make_state(manifest, make_prompt(tokens, seed));
    const auto sources = sources_of(state);
    const KeyedBlock block{std::to_string(seed), "", tokens, sources};
    must(client_.put_blocks(manifest, {&block, 1}, {.sync = true}));
    hits.push_back(std::move(must(client_.get_blocks(manifest, {&block.key, 1})).front()));
    expected.push_back(manifest.tensors().front().storage.type ? must(read_like(hits.back(), state)) : state);
  }
  void add_many(size_t count) {
    for (size_t index = 0; index < count; ++index) {
      add(paged(), 128 - index % 3);
    }
  }

  // It also fails the test if it succeeds with wrong values.
  Status read(const BlockReadOptions& options = {}) const {
    std::vector<Tensors> actual(expected.size());
    std::vector<std::vector<TensorBuffer>> buffers(expected.size());
    std::vector<BlockBuffers> blocks;
    for (size_t index = 0; index < expected.size(); ++index) {
      buffers[index] = buffers_of(actual[index] = blank(expected[index]));
      blocks.push_back({&hits[index], buffers[index]});
    }
    Status status = client_.read_blocks(blocks, options);
    EXPECT_TRUE(!status || actual == expected);
    return status;
  }

  std::vector<Hit> hits;
  std::vector<Tensors> expected;

 private:
  Client client_;
};

std::vector<std::string> files_in_order(const Daemon& daemon) {
  std::vector<std::string> files = daemon.block_files();
  std::ranges::sort(files, {},
                    [](const std::string& path) { return std::filesystem::path(path).filename(); });
  return files;
}

ON_EACH_TRANSPORT(ReadBlocks);

TEST_P(ReadBlocks, TakesOneRequestForEach32Files) {
  Blocks blocks(client_);
  blocks.add_many(70);
  const auto requests = [&] {
    return nlohmann::json::parse(daemon_.admin("stats")).at("latency").at("read").at("count").get<int>();
  };
  const int before = requests();
  must(blocks.read());
  EXPECT_EQ(requests() - before, 3);
  must(blocks.read({.threads = 3}));
}

TEST_P(ReadBlocks, MayMixManifestsSizesAndTensors) {
  Blocks blocks(client_);
  must(blocks.read());
  blocks.add_many(3);
  blocks.add(dense(), 16);
  blocks.add_many(3);
  blocks.expected.back().pop_back();
  for (int count = 0; count < 2; ++count) {
    blocks.add(paged(R"("block_tokens": 256, "storage": {"cache_type_k": "q8_0"},)"), 256);
  }
  // A prompt's hit, in more files than a batch has.
  const Prompt prompt = make_prompt(40 * 128);
  for (uint64_t tokens = 128; tokens <= prompt.length(); tokens += 128) {
    must(put_state(client_, paged(), make_prompt(tokens)));
  }
  blocks.add_many(2);
  blocks.hits.push_back(must(client_.lookup(paged(), prompt)));
  blocks.expected.push_back(make_state(paged(), prompt));
  blocks.add_many(2);
  must(blocks.read());
  must(blocks.read({.threads = 2}));
}

TEST_P(ReadBlocks, ReadsColdFiles) {
  Blocks blocks(client_);
  blocks.add_many(6);
  const std::vector<std::string> files = files_in_order(daemon_);
  for (const std::string& path : std::span(files).subspan(2)) {
    ::posix_fadvise(util::UniqueFd(::open(path.c_str(), O_RDONLY)).get(), 0, 0, POSIX_FADV_DONTNEED);
  }
  must(blocks.read());
}

TEST_P(ReadBlocks, NamesEachFault) {
  Blocks blocks(client_);
  blocks.add_many(4);
  const std::vector<std::string> files = files_in_order(daemon_);
  std::fstream(files.back(), std::ios::in | std::ios::out | std::ios::binary) << "rot";
  EXPECT_TRUE(fails(blocks.read(), ErrorCode::Damaged, "checksum"));
  std::filesystem::remove(files[1]);
  EXPECT_TRUE(fails(blocks.read(), ErrorCode::Damaged, "dropped"));
  EXPECT_EQ(must(client_.probe_blocks(paged(), std::vector<std::string>{"0", "1", "2", "3"})),
            (std::vector<uint64_t>{128, 0, 126, 0}));

  daemon_.kill();
  daemon_.start();
  EXPECT_TRUE(fails(blocks.read(), ErrorCode::LeaseGone));
  EXPECT_TRUE(fails(blocks.read({.threads = 0}), ErrorCode::InvalidArgument, "threads is 0"));
  blocks.hits[2] = must(client_.lookup(paged(), make_prompt(5)));
  EXPECT_TRUE(fails(blocks.read(), ErrorCode::InvalidArgument, "block 2: the lookup was a miss"));
  blocks.hits[1] = must(new_client().lookup(paged(), make_prompt(5)));
  EXPECT_TRUE(fails(blocks.read(), ErrorCode::InvalidArgument, "block 1 has no hit of this client"));
}

TEST_P(ReadBlocks, DropsAFileThatWasCutShortAtTheFirstRequest) {
  Blocks blocks(client_);
  blocks.add_many(4);
  must(blocks.read());
  std::filesystem::resize_file(files_in_order(daemon_).back(), 100);
  const uint64_t before = daemon_.stat("read_bytes");
  EXPECT_TRUE(fails(blocks.read(), ErrorCode::Damaged, "dropped"));
  EXPECT_LE(daemon_.stat("read_bytes") - before, 4 * 128 * kDenseTokenBytes);
  EXPECT_EQ(daemon_.stat("damaged_files"), 1);
}

TEST(ReadBlocksWithFewDescriptors, AChildGetsTheBytesInline) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "UBSan opens a pipe to check a pointer";
#endif
  const Daemon daemon;
  const int status = run_in_child([&] {
    Blocks blocks(daemon.client());
    blocks.add_many(5);
    const rlimit none{1, 1};
    return ::setrlimit(RLIMIT_NOFILE, &none) == 0 && blocks.read() && !HasFailure() ? 0 : 1;
  });
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace statecache::test
