// Manifests with pages, and an engine's state in several parts.
#include <fmt/core.h>

#include "admin/fixture.h"

namespace statecache::test {
namespace {

constexpr uint64_t kPage = 16;

Manifest paged(int rank, std::string_view lookahead = "0", std::string_view whole = "engine") {
  return must(Manifest::parse(fmt::format(
      R"({{"version": 1, "block_tokens": 64, "identity": {{"weights": "w",
           "topology": {{"tensor": {{"size": 2, "rank": {}}}}}, "extra": {{"statecache.page_tokens": "{}",
           "statecache.lookahead_tokens": "{}", "statecache.part_of": "{}"}}}},
         "tensors": [{{"name": "key", "role": "key", "dtype": "f32", "shape": ["prefix_tokens", 32]}}]}})",
      rank, kPage, lookahead, whole)));
}

class Pages : public AdminFixture {
 protected:
  void put(const Manifest& manifest, const Prompt& prompt, uint64_t tokens = 192) const {
    const Tensors state = make_state(manifest, prompt, tokens);
    EXPECT_EQ(must(client_.put(manifest, prompt, sources_of(state))).tokens, tokens);
  }
  uint64_t hit(const Manifest& manifest, const Prompt& prompt) const {
    return must(client_.probe(manifest, prompt)).tokens;
  }
};

TEST_F(Pages, PromptsShareOnlyWholeOnes) {
  put(paged(0), prompt_);
  EXPECT_EQ(hit(paged(0), prompt_), 192);
  EXPECT_EQ(hit(paged(0), make_prompt(47)), 32);
  EXPECT_EQ(hit(paged(0), make_prompt(15)), 0);
  EXPECT_EQ(hit(paged(0), branch(prompt_, 48, 200)), 48);

  // The page in which they part is the second prompt's own, from its first row.
  const Prompt other = branch(prompt_, 47, 200);
  EXPECT_EQ(hit(paged(0), other), 32);
  const Tensors state = make_state(paged(0), other, 192);
  EXPECT_EQ(must(client_.put(paged(0), other, sources_of(state))).reused_tokens, 32);
}

TEST_F(Pages, OneThatLooksAheadNeedsTheTokensAfterIt) {
  put(paged(0, "2"), prompt_);
  EXPECT_EQ(hit(paged(0, "2"), branch(prompt_, 49, 200)), 32);
  EXPECT_EQ(hit(paged(0, "2"), branch(prompt_, 50, 200)), 48);
  EXPECT_EQ(hit(paged(0, "2"), make_prompt(193)), 176);
}

TEST_F(Pages, OtherMediaPartWaysAtTheirFirstPageAndAHitMayEndInsideOne) {
  const auto with = [](uint64_t tokens, const MediaMark& mark) {
    Prompt prompt = make_prompt(tokens);
    prompt.marks = {mark};
    return prompt;
  };
  put(paged(0), with(200, {20, 100, "a"}));
  EXPECT_EQ(hit(paged(0), with(200, {20, 100, "a"})), 192);
  EXPECT_EQ(hit(paged(0), with(70, {20, 100, "a"})), 64);
  EXPECT_EQ(hit(paged(0), with(200, {20, 100, "b"})), 16);
  EXPECT_EQ(hit(paged(0), with(200, {21, 99, "a"})), 16);
  EXPECT_EQ(hit(paged(0), prompt_), 16);
}

TEST_F(Pages, ABadCountIsNamed) {
  const auto match = client_.probe(paged(0, "soon"), prompt_);
  ASSERT_FALSE(match);
  EXPECT_TRUE(holds(match.error().message, "identity.extra.statecache.lookahead_tokens"));
}

TEST_F(Pages, ExplainAndLookupNameThePageAndNotAToken) {
  put(paged(0), prompt_);
  const auto says = [&](const std::string& command, const Prompt& prompt, const std::string& text) {
    Words named = naming(prompt);
    named[1] = to_hex(paged(0).id()).substr(0, 8);
    std::string out = cli(Words{command} + named).out;
    std::ranges::replace(out, '\n', ' ');
    return holds(out, text);
  };
  for (const char* command : {"explain", "lookup"}) {
    EXPECT_TRUE(says(command, branch(prompt_, 10, 100), "in the page that starts at token 0"));
    EXPECT_TRUE(says(command, branch(prompt_, 40, 100), "in the page that starts at token 32"));
  }
  EXPECT_TRUE(says("explain", make_prompt(15), "pages of 16 tokens, and the prompt doesn't fill one"));
}

TEST_F(Pages, ExplainPinAndEvictCoverEveryPartFromOneId) {
  const Manifest stranger = paged(0, "0", "another engine");
  put(paged(0), prompt_);
  put(paged(1), make_prompt(100), 96);
  put(stranger, prompt_);
  Words named = naming(prompt_);
  named[1] = to_hex(paged(0).id()).substr(0, 8);
  EXPECT_EQ(cli_json(Words{"explain"} + named).at("tokens"), 96);

  put(paged(1), prompt_);
  EXPECT_TRUE(holds(cli(Words{"explain"} + named).out, "Every whole page of the prompt is stored."));
  EXPECT_TRUE(holds(cli(Words{"pin"} + named).out, "part 2 of 2: pinned 192 tokens of 200"));
  EXPECT_EQ(raw("list --pinned").at("prefixes").size(), 2);
  cli_json(Words{"unpin"} + named);
  EXPECT_EQ(raw("list --pinned").at("prefixes").size(), 0);

  cli_json(Words{"evict"} + named);
  EXPECT_EQ(hit(paged(0), prompt_), 0);
  EXPECT_EQ(hit(paged(1), prompt_), 0);
  EXPECT_EQ(hit(stranger, prompt_), 192);
}

}  // namespace
}  // namespace statecache::test
