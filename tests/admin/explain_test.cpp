// Each reason that `explain` gives, and its count in `stats`.
#include "admin/fixture.h"

namespace statecache::test {
namespace {

class Explain : public AdminFixture {
 protected:
  // Also looks the prompt up as an engine does, which must be counted under the same reason.
  Json explain(const Prompt& prompt, const std::string& reason, uint64_t tokens,
               std::string_view words) const {
    const Words line = Words{"explain"} + naming(prompt);
    Json answer = cli_json(line, tokens > 0 ? 0 : 1);
    EXPECT_EQ(answer.at("reason"), reason);
    EXPECT_EQ(answer.at("tokens"), tokens);
    const std::string text = cli(line).out;
    EXPECT_TRUE(holds(text, words));
    EXPECT_TRUE(fits(text, 80));

    const auto counted = [&] {
      const Json counts = raw("stats").at(tokens > 0 ? "short_hits" : "misses");
      return counts.at(reason == "diverged" ? "new" : reason).get<int>();
    };
    EXPECT_EQ(counted(), 0);
    must(client_.lookup(manifest_, prompt));
    EXPECT_EQ(counted(), 1);
    return answer;
  }
};

TEST_F(Explain, AWholeHit) {
  store(prompt_);
  EXPECT_EQ(cli_json(Words{"explain"} + naming(prompt_)).at("reason"), "complete");
  EXPECT_EQ(cli_json(Words{"explain", "--max-tokens", "70"} + naming(prompt_)).at("tokens"), 70);
}

TEST_F(Explain, AnUnknownManifestShowsTheNearest) {
  EXPECT_TRUE(cli_json(Words{"explain"} + naming(prompt_), 1).at("nearest").is_null());
  const Manifest near = small_manifest("tested");
  must(put_state(client_, near, prompt_));
  must(put_state(client_,
                 small_manifest("far", R"(, {"name": "s", "role": "state", "dtype": "u8", "shape": [1]})"),
                 make_prompt(900)));
  const Json nearest = explain(prompt_, "unknown_manifest", 0, "identity.weights").at("nearest");
  EXPECT_EQ(nearest.at("id"), to_hex(near.id()));
  EXPECT_EQ(nearest.at("differences"),
            Json::parse(R"([{"field": "identity.weights", "given": "test", "stored": "tested"}])"));

  const Json alone =
      cli_json(Words{"explain", "--admin-socket", dir_.path("absent.sock")} + naming(prompt_), 1);
  EXPECT_EQ(alone.at("reason"), "unknown_manifest");
  EXPECT_TRUE(holds(alone.at("admin_error"), "absent.sock"));
}

TEST_F(Explain, AManifestInAnotherNamespace) {
  must(put_state(client_named("other", "staging"), manifest_, prompt_));
  const Json answer = explain(prompt_, "unknown_manifest", 0, "stored in namespace 'staging'");
  EXPECT_EQ(answer.at("elsewhere").at(0).at("namespace"), "staging");
}

TEST_F(Explain, Diverged) {
  store(prompt_);
  EXPECT_EQ(explain(branch(prompt_, 77, 150), "diverged", 77, "diverged at token 77").at("diverged_at"), 77);
  explain(make_prompt(50, 7), "diverged", 0, "salt");
}

TEST_F(Explain, Evicted) {
  store(prompt_);
  raw("evict " + id_of(prompt_));
  explain(prompt_, "evicted", 0, "capacity");
}

TEST_F(Explain, Expired) {
  store(prompt_);
  ASSERT_EQ(raw("set time_to_live 1s").at("ok"), true);
  ASSERT_TRUE(eventually([&] { return daemon_.stat("blocks") == 0; }));
  explain(prompt_, "expired", 0, "time_to_live");
}

TEST_F(Explain, NoCheckpoint) {
  manifest_ = small_manifest("test", R"(, {"name": "s", "role": "state", "dtype": "f32", "shape": [8]})");
  store(make_prompt(90));
  store(prompt_);
  EXPECT_EQ(explain(branch(prompt_, 150, 180), "no_checkpoint", 90, "up to token 150").at("matched_tokens"),
            150);
}

TEST_F(Explain, IncompleteWindow) {
  manifest_ = small_manifest(
      "test",
      R"(, {"name": "w", "role": "value", "dtype": "f32", "window": 9, "shape": ["prefix_tokens", 8]})");
  store(prompt_);
  explain(branch(prompt_, 150, 180), "incomplete_window", 0, "sliding window");
}

TEST_F(Explain, Damaged) {
  store(make_prompt(64));
  damage_a_block();
  raw("verify");
  explain(make_prompt(64), "damaged", 0, "statecache verify");
}

}  // namespace
}  // namespace statecache::test
