// The lists that `warm` reads.
#include "cli/warm_list.h"

#include <filesystem>

#include "cli/harness.h"
#include "support/must.h"

namespace statecache::test {
namespace {

Words texts_of(const std::vector<cli::WarmItem>& items) {
  Words texts;
  for (const cli::WarmItem& item : items) {
    texts.push_back(item.body.contains("prompt") ? item.body["prompt"] : item.body["messages"][0]["content"]);
  }
  return texts;
}

using WarmList = CliFixture;

TEST_F(WarmList, EveryFormGivesTheSameTexts) {
  const Words expected = {"[INST] Be brief.\n\nReally.", "Caf\xc3\xa9"};
  for (const char* content :
       {"[INST] Be brief.\n\nReally.\n---\nCaf\xc3\xa9",
        "\xef\xbb\xbf---\r\n[INST] Be brief.\r\n\r\nReally.\r\n\r\n--- \r\nCaf\xc3\xa9\r\n---\r\n",
        R"(["[INST] Be brief.\n\nReally.", {"prompt": "Caf\u00e9"}])",
        R"({"messages": [{"role": "system", "content": "[INST] Be brief.\n\nReally."}]})"
        "\n\n"
        R"("Caf\u00e9")"}) {
    EXPECT_EQ(texts_of(must(cli::load_warm_list(write("list", content)))), expected) << content;
  }
  std::filesystem::create_directory(dir_.path("texts"));
  write("texts/b.md", "one\n---\ntwo\n");
  write("texts/a.txt", "[\"quoted\"]");
  write("texts/.DS_Store", std::string(4, '\0'));
  EXPECT_EQ(texts_of(must(cli::load_warm_list(dir_.path("texts")))),
            (Words{"[\"quoted\"]", "one\n---\ntwo"}));
}

TEST_F(WarmList, AFaultIsNamedBeforeAnythingIsSent) {
  const auto warm = [&](std::string_view name, std::string_view content) {
    return cli({"warm", "--url", "http://127.0.0.1:1", write(name, content)});
  };
  EXPECT_TRUE(refused(warm("list.txt", " \n---\n"), 2, "it has 0 prompts"));
  EXPECT_TRUE(refused(warm("list.txt", std::string("a\0b", 3)), 2, "list.txt: "));
  EXPECT_TRUE(refused(warm("list.json", R"(["a", "b")"), 2, "line 1"));
  EXPECT_TRUE(refused(warm("list.json", R"(["a", {"text": "b"}])"), 2, "prompt 2: "));
  EXPECT_TRUE(refused(warm("list.json", R"([{"prompt": "a", "messages": []}])"), 2, "prompt 1: "));
  EXPECT_TRUE(refused(warm("list.jsonl", "\"a\"\n\"b\n"), 2, "in line 2"));
}

}  // namespace
}  // namespace statecache::test
