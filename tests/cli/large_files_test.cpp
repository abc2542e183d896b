// Input files at and past their limits, with the memory of a small container.
#include <fmt/format.h>

#include "cli/harness.h"

namespace statecache::test {
namespace {

constexpr size_t kLargeBytes = 200 << 20;

// Copies of the text, up to that many bytes.
std::string repeated(std::string text, size_t bytes) {
  while (text.size() < bytes) {
    text.append(text, 0, bytes - text.size());
  }
  return text;
}

class LargeFiles : public CliFixture {
 protected:
  void SetUp() override {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    GTEST_SKIP() << "a sanitizer can't run in a limited address space";
#endif
  }

  ProcessResult within_one_gib(const Words& words) const {
    return run_program(Words{"prlimit", "--as=1073741824"} + command_line(words));
  }

  ProcessResult simulate(std::string_view trace) const {
    return within_one_gib({"simulate", "--trace", write("trace", trace), "--capacity-blocks", "10"});
  }

  ProcessResult lookup(std::string_view tokens) const {
    const std::string manifest =
        manifest_text(R"({"name": "key", "role": "key", "dtype": "f16", "shape": ["prefix_tokens", 32]})");
    return within_one_gib({"lookup", "--manifest", write("manifest", manifest), "--tokens",
                           write("tokens", tokens), "--connect", dir_.path("absent.sock")});
  }

  // Requests of 65,536 blocks each. Those with another first id share no block.
  static std::string requests(size_t count, size_t first_ids) {
    const std::string rest = repeated(",0", size_t{2} * 65535);
    std::string trace;
    for (size_t number = 0; number < count; ++number) {
      trace += fmt::format("{{\"input_length\": {}, \"hash_ids\": [{}{}]}}\n", 65536 * 512,
                           number % first_ids, rest);
    }
    return trace;
  }
};

TEST_F(LargeFiles, ATracesLineHasALimit) {
  const std::string line =
      R"({"input_length": 51200000000, "hash_ids": [)" + repeated("1,", kLargeBytes) + "1]}";
  EXPECT_TRUE(refused(simulate(line), 2, "line 1: it is longer than the limit of 4.0 MiB"));
}

TEST_F(LargeFiles, ATracesBlocksHaveALimit) {
  EXPECT_TRUE(refused(simulate(requests(260, 260)), 2,
                      "line 257: the trace has more than the limit of 16777216 different"));
}

TEST_F(LargeFiles, ATracesIdsHaveALimit) {
  EXPECT_TRUE(refused(simulate(requests(520, 1)), 2,
                      "line 513: the trace has more than the limit of 33554432 hash_ids"));
}

TEST_F(LargeFiles, NoPartOfATokensFileIsReadWithoutLimit) {
  EXPECT_TRUE(refused(lookup("[\"" + repeated("a", kLargeBytes) + "\"]"), 2, "past the limit of 1.0 MiB"));
  const std::string cases[][3] = {{"[\"", "1 ", "\"]"}, {"[", "1", "]"}, {"[1", "\n", "x"}, {"", "1a", ""}};
  for (const auto& [start, middle, end] : cases) {
    const std::string tokens = fmt::format("{}{}{}", start, repeated(middle, 2 << 20), end);
    EXPECT_TRUE(refused(lookup(tokens), 2, "past the limit of 1.0 MiB")) << start << middle;
  }
}

TEST_F(LargeFiles, TextThatGrowsAsUtf8IsRefusedLikewise) {
  const std::string hiragana = "\xFF\xFE" + repeated("B0", 254 << 20);
  EXPECT_TRUE(refused(lookup(hiragana), 2, "past the limit of 1.0 MiB"));
}

TEST_F(LargeFiles, TheLongestPromptIsStillRead) {
  EXPECT_TRUE(refused(lookup("[" + repeated("1,", (size_t{2} << 23) - 2) + "1]"), 3, "absent.sock"));
}

TEST_F(LargeFiles, AnEndlessFileIsCutOff) {
  EXPECT_TRUE(refused(within_one_gib({"simulate", "--trace", "/dev/zero", "--capacity-blocks", "10"}), 2,
                      "larger than the limit of 256.0 MiB"));
}

}  // namespace
}  // namespace statecache::test
