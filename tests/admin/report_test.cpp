// What the daemon counts of requests, and what `report`, `stats` and `list --sort` make of it.
#include <fmt/core.h>

#include <filesystem>

#include <cmath>
#include "admin/fixture.h"

namespace statecache::test {
namespace {

Prompt joined(Prompt first, const Prompt& second) {
  first.tokens[0].insert(first.tokens[0].end(), second.tokens[0].begin(), second.tokens[0].end());
  return first;
}

class Reports : public AdminFixture {
 protected:
  // As a client that reports nothing.
  void serve(const Prompt& prompt) const {
    const Hit hit = must(client_.lookup(manifest_, prompt));
    if (hit.tokens() > 0) {
      must(read_like(hit, make_state(manifest_, prompt, hit.tokens())));
    }
    store(prompt);
  }

  void ask(const Prompt& prompt) const { must(client_.lookup(manifest_, prompt)); }

  void report(const Prompt& prompt, Outcome outcome) const {
    const uint64_t before = daemon_.stat("requests");
    outcome.request = before + 1;
    outcome.prompt_tokens = prompt.length();
    // An engine asks again while a request waits.
    for (int round = 0; round < 2; ++round) {
      if (const Hit hit = must(client_.lookup(manifest_, prompt, {.request = outcome.request}));
          hit.tokens() > 0) {
        must(read_like(hit, make_state(manifest_, prompt, hit.tokens())));
      }
    }
    client_.report(manifest_, outcome);
    ASSERT_TRUE(eventually([&] { return daemon_.stat("requests") == before + 1; }));
  }

  Json totals() const { return raw("report").at("totals"); }

  // Without those that are zero.
  std::map<std::string, double> losses() const {
    auto all = totals().at("lost_tokens").get<std::map<std::string, double>>();
    std::erase_if(all, [](const auto& each) { return each.second == 0; });
    return all;
  }

  // Text is recognised by a sample of it.
  void expect_lost(const std::string& reason, double tokens) const {
    auto lost = losses();
    EXPECT_NEAR(lost[reason], tokens, 64) << reason;
    EXPECT_EQ(lost.size(), 1) << Json(lost);
  }
};

TEST_F(Reports, OnlyWhatTheEngineTookCountsAsRestored) {
  report(prompt_, {.prefill_tokens = 200, .prefill_seconds = 4});
  store(prompt_);
  report(make_prompt(250), {.engine_cached_tokens = 150, .restored_tokens = 50, .restore_seconds = 0.25});
  const Json counted = totals();
  EXPECT_EQ(counted.at("requests"), 2);
  EXPECT_EQ(counted.at("prompt_tokens"), 450);
  EXPECT_EQ(counted.at("engine_cached_tokens"), 150);
  EXPECT_EQ(counted.at("restored_tokens"), 50);
  EXPECT_EQ(counted.at("new_tokens"), 250);
  EXPECT_EQ(counted.at("saved_prefill_seconds"), 1.0);
  EXPECT_EQ(counted.at("restore_seconds"), 0.25);
  EXPECT_EQ(raw("clients").at("clients").at(0).at("restored_tokens"), 50);

  report(prompt_, {.engine_cached_tokens = 120});
  EXPECT_EQ(losses(), (std::map<std::string, double>{{"not_restored", 80}}));
}

TEST_F(Reports, AClientThatReportsNothingCountsWhatItReadOnce) {
  serve(prompt_);
  ask(prompt_);
  EXPECT_EQ(totals().at("restored_tokens"), 0);
  const Hit hit = must(client_.lookup(manifest_, prompt_));
  for (int round = 0; round < 2; ++round) {
    must(read_like(hit, make_state(manifest_, prompt_)));
  }
  EXPECT_EQ(totals().at("restored_tokens"), 200);
  EXPECT_TRUE(holds(cli({"report"}).out, "The time saved is unknown"));
}

TEST_F(Reports, FiguresThatCantBeTrueAreCut) {
  report(prompt_, {.engine_cached_tokens = 150,
                   .restored_tokens = UINT64_MAX,
                   .restore_seconds = std::nan(""),
                   .prefill_tokens = 10,
                   .prefill_seconds = -1});
  EXPECT_EQ(totals().at("restored_tokens"), 50);
  EXPECT_EQ(totals().at("untimed_tokens"), 50);
  EXPECT_EQ(totals().at("restore_seconds"), 0);
}

TEST_F(Reports, AChatsNextTurnLosesNothing) {
  for (const uint64_t tokens : {300, 600, 900}) {
    serve(make_prompt(tokens));
    serve(branch(make_prompt(300), 250, tokens));
  }
  EXPECT_TRUE(losses().empty()) << Json(losses());
  EXPECT_EQ(raw("stats").at("short_hits").at("diverged"), 0);
  EXPECT_EQ(raw("stats").at("short_hits").at("new"), 5);
}

TEST_F(Reports, KnownTextAfterAnotherBeginningHasDiverged) {
  serve(joined(make_prompt(10, 5), make_prompt(1000)));
  serve(joined(joined(make_prompt(13, 6), make_prompt(1000)), make_prompt(500, 7)));
  expect_lost("diverged", 1000);
  EXPECT_EQ(raw("stats").at("misses").at("diverged"), 1);
}

TEST_F(Reports, AnotherSaltIsNamed) {
  Prompt prompt = make_prompt(1000);
  serve(prompt);
  prompt.salt = "other";
  ask(prompt);
  expect_lost("other_salt", 1000);
}

TEST_F(Reports, AnotherModelIsNamedButNoOtherNamespace) {
  serve(make_prompt(1000));
  must(client_named("engine", "other").lookup(manifest_, make_prompt(1000)));
  must(client_.lookup(small_manifest("other"), make_prompt(1000)));
  expect_lost("other_model", 1000);
  EXPECT_EQ(raw("report --namespace other").at("totals").at("new_tokens"), 1000);
}

TEST_F(Reports, WhatWasNeverPutIsNamed) {
  ask(make_prompt(1000));
  ask(make_prompt(1000));
  expect_lost("not_stored", 1000);
}

TEST_F(Reports, EvictedTokensAreCountedExactlyAndNotTheNewOnesAfterThem) {
  serve(make_prompt(500));
  serve(make_prompt(1000));
  ASSERT_EQ(raw("evict " + id_of(make_prompt(1000))).at("ok"), true);
  ask(make_prompt(1400));
  EXPECT_EQ(losses(), (std::map<std::string, double>{{"evicted", 1000}}));
}

TEST_F(Reports, NewTextThatBeginsLikeAnEvictedPromptIsNew) {
  serve(make_prompt(1000));
  raw("evict " + id_of(make_prompt(1000)));
  ask(branch(make_prompt(1000), 1, 1000));
  EXPECT_EQ(losses(), (std::map<std::string, double>{{"evicted", 1}}));
  ask(branch(make_prompt(1000), 700, 1000, 3));
  expect_lost("evicted", 701);
}

TEST_F(Reports, TheEstimateForOtherSizesStartsAnewWithTheCapacity) {
  const auto gain_after_a_loop = [&] {
    for (uint32_t request = 0; request < 30; ++request) {
      serve(make_prompt(4096, 1 + request % 10));
    }
    raw("flush");
    return raw("report").at("disk").at("other_sizes").at(1).at("hit_rate_gain").get<double>();
  };
  raw("set capacity 4M");
  EXPECT_GT(gain_after_a_loop(), 0.1);
  raw("set capacity 64M");
  EXPECT_TRUE(holds(cli({"report"}).out, "too few lookups at this capacity"));
  EXPECT_EQ(gain_after_a_loop(), 0);
}

TEST_F(Reports, ALostKeyedBlockCountsItsOwnLength) {
  const Tensors state = make_state(manifest_, make_prompt(10));
  const std::vector<TensorSource> sources = sources_of(state);
  const KeyedBlock block{.key = "short", .tokens = 10, .sources = sources};
  must(client_.put_blocks(manifest_, {&block, 1}));
  store(prompt_);
  raw("evict --writer engine");
  const Words keys = {"short", "unknown"};
  must(client_.probe_blocks(manifest_, keys));
  must(client_.probe_blocks(manifest_, keys, {}, true));
  EXPECT_EQ(losses(), (std::map<std::string, double>{{"evicted", 10}}));
}

TEST_F(Reports, RowsWithoutACheckpointAreNamed) {
  manifest_ = small_manifest(
      "hybrid", R"(, {"name": "state", "role": "state", "dtype": "f32", "shape": ["batch", 8]})");
  serve(make_prompt(300));
  ask(branch(make_prompt(300), 250, 400));
  EXPECT_EQ(losses(), (std::map<std::string, double>{{"no_checkpoint", 250}}));
}

TEST_F(Reports, TotalsAndRatesOutlastARestartAndAClear) {
  report(prompt_, {.prefill_tokens = 100, .prefill_seconds = 1});
  store(prompt_);
  daemon_.stop();
  daemon_.start();
  report(prompt_, {.restored_tokens = 200});
  raw("flush");
  raw("clear --all");
  daemon_.kill();
  daemon_.start();
  const Json answer = raw("report --since 1d");
  EXPECT_EQ(answer.at("totals").at("requests"), 2);
  EXPECT_EQ(answer.at("totals").at("saved_prefill_seconds"), 2.0);
  EXPECT_EQ(answer.at("clients").at(0).at("model"), "test");
  EXPECT_EQ(answer.at("clients").at(0).at("client"), "engine");
  EXPECT_GE(answer.at("disk").at("written_bytes"), 200 * 128);
  EXPECT_EQ(daemon_.stat("requests"), 0);
}

TEST_F(Reports, ADamagedDayIsLeftOutAndOldOnesGo) {
  serve(prompt_);
  daemon_.stop();
  const std::string folder = daemon_.data_dir() + "/usage";
  write_file(files_under(folder).at(0), "rot");
  for (int day = 1; day <= 100; ++day) {
    write_file(fmt::format("{}/{}", folder, day), "");
  }
  daemon_.start();
  serve(prompt_);
  raw("flush");
  EXPECT_EQ(totals().at("requests"), 1);
  EXPECT_LE(files_under(folder).size(), 93);
  EXPECT_FALSE(std::filesystem::exists(folder + "/1"));
}

TEST_F(Reports, ClientsBeyondTheLimitShareARowAndLoseNoToken) {
  for (int number = 0; number < 100; ++number) {
    must(client_named(fmt::format("replica {}", number)).lookup(manifest_, make_prompt(10)));
  }
  const Json answer = raw("report");
  EXPECT_EQ(answer.at("totals").at("prompt_tokens"), 1000);
  if (answer.at("periods").size() == 1) {  // each hour has its own limit
    EXPECT_EQ(answer.at("clients").size(), 65);
    EXPECT_EQ(answer.at("clients").at(0).at("client"), nullptr);
  }
}

TEST_F(Reports, ASharedPrefixIsListedAndCanBePinned) {
  for (uint32_t chat = 0; chat < 32; ++chat) {
    serve(branch(prompt_, 150, 200, 100 + chat));
  }
  const Json rows = cli_json({"list", "--sort", "uses", "--limit", "2"}).at("prefixes");
  EXPECT_EQ(rows.at(0).at("tokens"), 150);
  EXPECT_EQ(rows.at(0).at("uses"), 32);
  EXPECT_EQ(rows.at(0).at("branches"), 32);
  EXPECT_EQ(rows.at(1).at("uses"), 1);
  const std::string id = rows.at(0).at("id").get<std::string>().substr(0, 12);
  EXPECT_TRUE(holds(cli({"list", "--sort", "uses"}).out, "statecache pin " + id + " --max-tokens 150\n"));
  EXPECT_EQ(cli_json({"pin", id, "--max-tokens", "150"}).at("tokens"), 150);
  EXPECT_EQ(cli_json({"report"}).at("hottest").at(0).at("pins").size(), 1);
  EXPECT_TRUE(refused(cli({"list", "--sort", "use"}), 2, "'uses'"));
}

TEST_F(Reports, TheTextFitsATerminalAndThePageEscapesNames) {
  EXPECT_TRUE(holds(cli({"report"}).out, "0 requests"));
  client_ = client_named("<script>&");
  serve(prompt_);
  serve(prompt_);
  raw("flush");
  const std::string text = cli({"report", "--since", "7d"}).out;
  EXPECT_TRUE(fits(text, 80));
  EXPECT_TRUE(holds(text, "200   50.0%  restored by statecache\n"));
  EXPECT_TRUE(holds(text, "Twice the disk would give 0.0 more points"));
  EXPECT_EQ(cli({"report", "--html", dir_.path("report.html")}).status, 0);
  const std::string page = read_file(dir_.path("report.html"));
  EXPECT_TRUE(holds(page, "&#60;script&#62;&#38;"));
  EXPECT_FALSE(holds(page, "<script"));
  EXPECT_TRUE(refused(cli({"report", "--since", "lately"}), 2, "--since is 'lately'"));
}

TEST_F(Reports, StatsOpensWithTenLinesAndLeavesOutWhatIsOff) {
  serve(prompt_);
  serve(prompt_);
  const std::string text = cli({"stats"}).out;
  const std::string opening = text.substr(0, text.find("\n\n") + 1);
  EXPECT_EQ(std::ranges::count(opening, '\n'), 10);
  EXPECT_TRUE(holds(opening, "restored     200 tokens, 50.0% of all\n"));
  for (const char* name : {"s3_requests", "peer_pulls", "directory_paused", "memory_only_bytes"}) {
    EXPECT_FALSE(holds(text, name));
    EXPECT_TRUE(cli_json({"stats"}).contains(name));
  }
}

}  // namespace
}  // namespace statecache::test
