#include <gmock/gmock.h>

#include "../cli/harness.h"

namespace statecache::test {
namespace {

class Simulate : public CliFixture {
 protected:
  Words once(std::string_view trace, const std::string& blocks) const {
    return {"simulate", "--trace", write("trace", trace), "--capacity-blocks", blocks, "--policy", "LRU"};
  }
};

constexpr std::string_view kTrace = R"({"timestamp": 0, "input_length": 1000, "hash_ids": [1, 2]}
{"input_length": 1024, "hash_ids": [1, 3]}
{"input_length": 1000, "hash_ids": [1, 2]}
{"input_length": 976, "hash_ids": [2, 1]})";

TEST_F(Simulate, CountsTokensAndEvictsTailFirst) {
  EXPECT_EQ(cli_json(once(kTrace, "3")).at("token_hit_rate"), (512 + 1000) / 4000.0);
  EXPECT_EQ(cli_json(once(kTrace, "2")).at("hit_tokens"), 512 + 512);
  EXPECT_EQ(cli_json(once(kTrace, "1")).at("hit_tokens"), 0);
}

TEST_F(Simulate, CountsWhatTheDiskTakesBehindMemory) {
  Words words = once(kTrace, "3");
  EXPECT_EQ(cli_json(words).at("written_blocks"), 5);
  words.insert(words.end(), {"--memory-blocks", "10"});
  EXPECT_EQ(cli_json(words).at("written_blocks"), 0);
  words.insert(words.end(), {"--write-budget-blocks", "10"});
  EXPECT_TRUE(refused(cli(words), 2, "needs a timestamp"));
}

TEST_F(Simulate, ReadsATraceAsPeopleSaveIt) {
  const std::string line = "{\"Input_Length\": 512.0, \"HASH_IDS\": [7]}";
  EXPECT_EQ(cli_json(once("\xEF\xBB\xBF" + line + ",\r\n\r\n  " + line + "\r\n", "5")).at("token_hit_rate"),
            0.5);
}

TEST_F(Simulate, NamesWhatIsWrong) {
  EXPECT_TRUE(refused(cli(once("\n", "1")), 2, "no request"));
  EXPECT_TRUE(refused(cli(once("\n[1]", "1")), 2, "line 2: expected an object whose input_length"));
  EXPECT_TRUE(refused(cli(once(R"({"input_length": 5, "hash_ids": ["a"]})", "1")), 2, "a list of integers"));
  EXPECT_TRUE(refused(cli(once(R"({"input_length": 32, "hash_ids": [1, 2]})", "1")), 2, "one for each 512"));
  EXPECT_TRUE(refused(cli({"simulate", "--trace", write("trace", kTrace)}), 2, "--capacity-blocks"));
}

TEST_F(Simulate, SizesADiskForEachType) {
  const std::string manifest =
      write("m.json",
            manifest_text(R"({"name": "k", "role": "key", "dtype": "f16", "shape": ["prefix_tokens", 64]})"));
  const Json report = cli_json(
      {"simulate", "--trace", write("trace", kTrace), "--manifest", manifest, "--sizes", "128K, 1M,"});
  const Json& rows = report.at("token_hit_rates");
  ASSERT_EQ(rows.size(), 20);
  EXPECT_EQ(rows[0].at("capacity_blocks"), 2);
  EXPECT_EQ(rows[0].at("lru"), 1024 / 4000.0);
  EXPECT_EQ(rows[4].at("type"), "q8_0");
  EXPECT_EQ(rows[4].at("capacity_blocks"), 3);
  EXPECT_EQ(rows[4].at("belady"), report.at("unlimited"));
}

}  // namespace
}  // namespace statecache::test
