// The policy in the real daemon.
#include <gmock/gmock.h>

#include <numeric>

#include "../store/support.h"
#include "cli/harness.h"
#include "cli/trace.h"
#include "workloads.h"

namespace statecache::test {
namespace {

using eviction::Policy;

// A block is 128 KiB, beside which the index is small.
Manifest wide_rows() {
  return manifest_of(R"({"name": "rows", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", 256]})",
                     R"("block_tokens": 512,)");
}

// Looks each request up and puts it. Gives the share of the tokens that hit.
double serve(const Daemon& daemon, std::span<const Workload::Ids> requests) {
  const Client client = daemon.client();
  const Manifest manifest = wide_rows();
  const std::vector<std::byte> zeros(64 << 17);
  eviction::Score score;
  for (const Workload::Ids& ids : requests) {
    Prompt prompt{std::vector<uint32_t>()};
    for (const uint64_t id : ids) {
      prompt.tokens[0].insert(prompt.tokens[0].end(), 512, static_cast<uint32_t>(id));
    }
    score.tokens += prompt.length();
    score.hit_tokens += must(client.lookup(manifest, prompt)).tokens();
    const TensorSource source{"rows", zeros.data(), DType::U8, {prompt.length(), 256}};
    must(client.put(manifest, prompt, {&source, 1}));
  }
  return score.rate();
}

class BothPolicies : public ::testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, BothPolicies, ::testing::Values("default", "lru"),
                         [](const auto& test) { return test.param; });

TEST_P(BothPolicies, TheSimulatorPredictsTheDaemonFromItsOwnTrace) {
  Daemon daemon({.arguments = {"--capacity", "32MiB", "--eviction", GetParam()}});
  const std::string path = daemon.dir().path("trace");
  order(daemon, "set trace_file " + path);
  const Workload workload = Workload().chats(400, 20).with_scan(20);
  const double served = serve(daemon, workload.requests);
  const uint64_t blocks = daemon.stat("blocks");
  order(daemon, "set trace_file off");

  const eviction::Trace recorded = must(cli::parse_trace(read_file(path)));
  EXPECT_EQ(recorded.lookup_count(), workload.requests.size());
  const double simulated =
      eviction::replay(recorded, {blocks}, GetParam() == "lru" ? Policy::Lru : Policy::Default).whole.rate();
  fmt::print("served {:.3f}, simulated {:.3f}, in {} blocks\n", served, simulated, blocks);
  EXPECT_NEAR(served, simulated, 0.03);
}

// Each chat has five turns after one system prompt, and stores its replies too.
TEST(Eviction, TheSimulatorPredictsShortChats) {
  constexpr std::string_view kRows =
      R"({"name": "rows", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", 8192]})";
  const Manifest dense = manifest_of(kRows);
  const Manifest hybrid = manifest_of(
      std::string(kRows) + R"(, {"name": "state", "role": "state", "dtype": "u8", "shape": [65536]})");
  for (const auto& [manifest, capacity, align] :
       {std::tuple(dense, "1G", 1U), {dense, "1G", 16}, {hybrid, "1G", 1}, {dense, "14M", 1}}) {
    const Daemon daemon({.arguments = {"--capacity", capacity}});
    const Client client = daemon.client();
    const std::string path = daemon.dir().path("trace");
    order(daemon, "set trace_file " + path);
    const std::vector<std::byte> zeros(8192 << 10);
    std::vector<Prompt> chats(12, make_prompt(130));
    for (uint32_t turn = 0; turn < 60; ++turn) {
      Prompt& chat = chats[turn < 30 ? turn % 6 : 6 + turn % 6];
      chat = branch(chat, chat.length(), chat.length() + 25, 100 + turn);
      must(client.lookup(manifest, chat, {.max_tokens = chat.length() - 1, .align = align}));
      chat = branch(chat, chat.length(), chat.length() + 40, 200 + turn);
      const TensorSource sources[] = {{"rows", zeros.data(), DType::U8, {chat.length(), 8192}},
                                      {"state", zeros.data(), DType::U8, {65536}}};
      must(client.put(manifest, chat, std::span(sources, manifest.tensors().size())));
    }
    order(daemon, "set trace_file off");
    const double served = Json::parse(daemon.admin("stats")).at("token_hit_rate");
    // The simulator knows nothing of the index, which takes much of so small a store.
    const std::string size =
        daemon.stat("evicted_files") > 0 ? std::to_string(daemon.stat("stored_bytes")) : capacity;
    const ProcessResult simulated =
        run_program({program_path("statecache"), "simulate", "--trace", path, "--sizes", size, "--json"});
    ASSERT_EQ(simulated.status, 0) << simulated.out;
    const double predicted = Json::parse(simulated.out).at("token_hit_rates").at(0).at("default");
    fmt::print("served {:.3f}, simulated {:.3f}, in {}, evicted {} files\n", served, predicted, size,
               daemon.stat("evicted_files"));
    EXPECT_GT(served, 0.5);
    EXPECT_NEAR(served, predicted, 0.02);
  }
}

TEST(Eviction, TheReportPredictsTwiceTheDisk) {
  const Workload workload = Workload().chats(700, 60);
  Daemon small({.arguments = {"--capacity", "48MiB"}});
  const Daemon large({.arguments = {"--capacity", "96MiB"}});
  const std::span<const Workload::Ids> requests = workload.requests;
  const auto tokens_of = [](std::span<const Workload::Ids> some) {
    return std::accumulate(some.begin(), some.end(), 0.0,
                           [](double sum, const auto& ids) { return sum + ids.size(); });
  };
  double hits = serve(small, requests.first(350)) * tokens_of(requests.first(350));
  small.stop();
  small.start();
  hits += serve(small, requests.last(350)) * tokens_of(requests.last(350));
  const double gain = serve(large, requests) - hits / tokens_of(requests);
  order(small, "flush");
  const Json doubled = Json::parse(small.admin("report")).at("disk").at("other_sizes").at(1);
  fmt::print("gained {:.3f}, predicted {}\n", gain, doubled.dump());
  EXPECT_EQ(doubled.at("factor"), 2);
  EXPECT_GT(gain, 0.08);
  EXPECT_NEAR(doubled.at("hit_rate_gain"), gain, 0.03);
}

TEST(Eviction, TheSimulatorPredictsBothTiers) {
  const Daemon daemon({.arguments = {"--capacity", "96MiB"}, .memory_capacity = "24MiB"});
  const Workload workload = Workload().chats(1200, 60).with_scan(20);
  const double served = serve(daemon, workload.requests);
  // A block file has a footer beside its 128 KiB, and the index takes some of the disk.
  const uint64_t memory_blocks = (24 << 10) / 130;
  const uint64_t disk_blocks = (95 << 10) / 130;
  const eviction::Replay simulated =
      eviction::replay(workload.trace(), {disk_blocks, memory_blocks}, Policy::Default);
  const auto written = static_cast<double>(daemon.stat("disk_written_bytes")) / (130 << 10);
  fmt::print("served {:.3f} and wrote {:.0f} blocks, simulated {:.3f} and {}\n", served, written,
             simulated.whole.rate(), simulated.written_blocks);
  EXPECT_NEAR(served, simulated.whole.rate(), 0.03);
  EXPECT_NEAR(written / static_cast<double>(simulated.written_blocks), 1, 0.3);
}

TEST(Eviction, WhatWasLearnedSurvivesARestart) {
  // Only the saved policy tells that the second round of a loop is coming.
  const Workload workload = Workload().loop(200, 40);
  const std::span<const Workload::Ids> requests = workload.requests;
  const auto after_a_restart = [&](bool forgets) {
    Daemon daemon({.arguments = {"--capacity", "32MiB"}});
    serve(daemon, requests.first(160));
    daemon.stop();
    if (forgets) {
      EXPECT_TRUE(std::filesystem::remove(daemon.data_dir() + "/demand"));
    }
    daemon.start();
    return serve(daemon, requests.last(40));
  };
  EXPECT_GT(after_a_restart(false), after_a_restart(true) + 0.15);
}

TEST(Eviction, APassedCheckpointGoesBeforeOlderConversationsAndRowsGoWithTheirLastOne) {
  const Manifest manifest = manifest_of(R"(
      {"name": "rows", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", 65536]},
      {"name": "state", "role": "state", "dtype": "u8", "shape": [1048576]})");
  Daemon daemon;
  const Client client = daemon.client();
  const auto turn = [&](uint64_t tokens, uint32_t seed) {
    must(client.lookup(manifest, make_prompt(tokens, seed)));
    must(put_state(client, manifest, make_prompt(tokens, seed)));
  };
  const auto evict_one = [&] {
    order(daemon, "flush");
    order(daemon, "set capacity " + std::to_string(daemon.stat("used_bytes") - (700 << 10)));
  };
  turn(16, 1);
  turn(16, 2);
  turn(32, 2);
  evict_one();
  EXPECT_EQ(daemon.stat("checkpoints"), 2);
  EXPECT_EQ(must(client.probe(manifest, make_prompt(16, 2))).tokens, 0);
  EXPECT_EQ(must(client.probe(manifest, make_prompt(16, 1))).tokens, 16);
  evict_one();
  evict_one();
  EXPECT_EQ(daemon.stat("checkpoints"), 1);
  EXPECT_EQ(daemon.stat("blocks"), 2);
}

TEST(Trace, HasNoTokenAndABadPathChangesNothing) {
  Daemon daemon;
  EXPECT_THAT(daemon.admin("set trace_file " + daemon.dir().path("absent/trace")),
              ::testing::HasSubstr("can't open trace_file"));
  std::vector<std::string> hashes;
  for (const char* name : {"first", "second"}) {
    order(daemon, "set trace_file " + daemon.dir().path(name));
    must(daemon.client().lookup(wide_rows(), make_prompt(600)));
    order(daemon, "set trace_file off");
    const std::string line = read_file(daemon.dir().path(name));
    EXPECT_THAT(line, ::testing::ContainsRegex(R"("input_length": 600, .*"hash_ids": \[[0-9]+, [0-9]+\])"));
    hashes.push_back(line.substr(line.find('[')));
  }
  EXPECT_NE(hashes[0], hashes[1]);
}

}  // namespace
}  // namespace statecache::test
