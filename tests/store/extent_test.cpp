// Files that hold many blocks, through the real daemon: how they come about, and how they come apart.
#include <gmock/gmock.h>

#include <future>

#include "store/support.h"

namespace statecache::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using ::testing::Each;
using Keys = std::vector<std::string>;

void after_a_kill_and_a_rebuild(Daemon& daemon, const std::function<void()>& check) {
  check();
  daemon.kill();
  daemon.start();
  check();
  daemon.stop();
  const ProcessResult checked = fsck(daemon.data_dir(), "check");
  EXPECT_EQ(checked.status, 0) << checked.out;
  fs::remove_all(daemon.data_dir() + "/index");
  daemon.start();
  order(daemon, "verify");
  check();
}

TEST(Extents, HoldAsManyBlocksAsTheirSizeAllows) {
  Daemon daemon({.arguments = {"--extent-size", "80K"}});
  const Prompt prompt = make_prompt(320);  // 20 blocks of 16 KiB
  must(put_state(daemon.client(), dense(), prompt));
  EXPECT_EQ(daemon.block_files().size(), 5);
  after_a_kill_and_a_rebuild(daemon, [&] {
    EXPECT_EQ(daemon.stat("blocks"), 20);
    for (const uint64_t shared : {1, 16, 63, 64, 65, 319}) {
      EXPECT_TRUE(restores(daemon.client(), dense(), branch(prompt, shared, 400), shared));
    }
  });
}

TEST(Extents, HoldOneBlockWhereStateExpires) {
  const Daemon daemon({.arguments = {"--time-to-live", "1h"}});
  must(put_state(daemon.client(), dense(), make_prompt(64)));
  EXPECT_EQ(daemon.block_files().size(), 4);
}

TEST(Extents, ThatAreDamagedCostTheirOwnBlocksAndAPutFillsTheGap) {
  Daemon daemon({.arguments = {"--extent-size", "80K"}});
  const Client client = daemon.client();
  const Prompt prompt = make_prompt(320);
  must(put_state(client, dense(), prompt));
  flip_bit(files_by_age(daemon).at(1), 40'000);
  EXPECT_TRUE(fails(read_like(must(client.lookup(dense(), prompt)), make_state(dense(), prompt)),
                    ErrorCode::Damaged));
  EXPECT_TRUE(restores(client, dense(), prompt, 64));
  EXPECT_EQ(must(put_state(client, dense(), make_prompt(128))).sent_bytes, 64 * kDenseTokenBytes);
  after_a_kill_and_a_rebuild(daemon, [&] { EXPECT_TRUE(restores(client, dense(), prompt, 320)); });
}

TEST(Extents, LoseAnEvictedTailFromTheDiskAndKeepAPinnedHead) {
  for (const Manifest& manifest : {dense(), hybrid()}) {
    Daemon daemon;
    const Client client = daemon.client();
    const Prompt prompt = make_prompt(160);
    const Prompt fork = branch(prompt, 64, 100);
    must(put_state(client, manifest, prompt));
    must(put_state(client, manifest, fork));
    order(daemon, "pin " + id_of(client, manifest, fork));
    const Hit hit = must(client.lookup(manifest, prompt));
    order(daemon, "evict " + id_of(client, manifest, prompt));
    EXPECT_EQ(must(read_like(hit, make_state(manifest, prompt))), make_state(manifest, prompt));
    daemon.stop();
    daemon.start();
    after_a_kill_and_a_rebuild(daemon, [&] {
      EXPECT_EQ(must(client.probe(manifest, prompt)).matched_tokens, 64);
      EXPECT_TRUE(restores(client, manifest, fork, 100));
      EXPECT_TRUE(contains(order(daemon, "list --pinned"), R"("tokens":100,"expires")"));
    });
  }
}

Manifest quantized() {
  return manifest_of(kDenseTensors,
                     R"("block_tokens": 16, "storage": {"cache_type_k": "q8_0", "cache_type_v": "q4_0"},)");
}

TEST(Merges, JoinAChatsTurnsAndChangeNoByte) {
  for (const Manifest& manifest : {dense(), hybrid(), quantized()}) {
    Daemon daemon;
    const Client client = daemon.client();
    std::map<uint64_t, Tensors> turns;
    for (uint64_t tokens = 5; tokens <= 200; tokens += 5) {
      const Prompt prompt = make_prompt(tokens);
      must(put_state(client, manifest, prompt));
      turns[tokens] = must(read_like(must(client.lookup(manifest, prompt)), make_state(manifest, prompt)));
      if (tokens == 35) {
        must(put_state(client, manifest, branch(prompt, 33, 50)));
        order(daemon, "pin " + id_of(client, manifest, prompt));
      }
    }
    ASSERT_TRUE(eventually(
        [&] { return client.lookup(manifest, make_prompt(200)) && daemon.stat("merged_files") >= 16; }));
    order(daemon, "flush");
    after_a_kill_and_a_rebuild(daemon, [&] {
      for (const auto& [tokens, state] : turns) {
        const Hit hit = must(client.lookup(manifest, make_prompt(tokens)));
        ASSERT_EQ(hit.tokens(), tokens);
        EXPECT_EQ(must(read_like(hit, state)), state);
      }
      EXPECT_EQ(must(client.probe(manifest, branch(make_prompt(35), 33, 50))).tokens, 50);
      EXPECT_TRUE(contains(order(daemon, "list --pinned"), R"("tokens":35,"expires")"));
    });
  }
}

TEST(Merges, LeaveALeaseAndAPutInFlightWhole) {
  const Daemon daemon;
  const Client client = daemon.client();
  for (uint64_t tokens = 3; tokens <= 90; tokens += 3) {
    must(put_state(client, dense(), make_prompt(tokens)));
  }
  Put put = written_put(client, dense(), make_prompt(120));
  {
    const Hit hit = must(client.lookup(dense(), make_prompt(90)));
    ASSERT_TRUE(eventually([&] { return daemon.stat("merged_files") == 30; }));
    const Tensors state = make_state(dense(), make_prompt(90));
    EXPECT_EQ(must(read_like(hit, state)), state);
  }
  must(put.commit());
  EXPECT_TRUE(restores(client, dense(), make_prompt(120), 120));
  EXPECT_TRUE(eventually([&] { return daemon.block_files().size() == 2; }));
}

TEST(Merges, KeepTheirCopyFromEvictionForAPutThatBuildsOnTheOriginals) {
  const Daemon daemon({.arguments = {"--capacity", "4M", "--extent-size", "1M", "--eviction", "lru"}});
  const Client client = daemon.client();
  for (uint64_t tokens = 3; tokens <= 90; tokens += 3) {
    must(put_state(client, dense(), make_prompt(tokens)));
  }
  Put put = written_put(client, dense(), make_prompt(120));
  must(client.lookup(dense(), make_prompt(90)));
  ASSERT_TRUE(eventually([&] { return daemon.stat("merged_files") == 30; }));
  order(daemon, "flush");
  for (uint32_t seed = 2; daemon.stat("evicted_files") < 10; ++seed) {
    must(put_state(client, dense(), make_prompt(200, seed)));
  }
  must(put.commit());
  EXPECT_TRUE(restores(client, dense(), make_prompt(120), 120));
  EXPECT_TRUE(eventually([&] { return daemon.stat("held_bytes") == 0; }));
}

TEST(Merges, KeepWritersApart) {
  const Daemon daemon;
  const auto client_named = [&](const std::string& name) {
    ClientOptions options = Daemon::client_options(daemon.socket());
    options.name = name;
    return Client(options);
  };
  for (uint64_t tokens = 1; tokens <= 40; ++tokens) {
    must(put_state(client_named(tokens <= 20 ? "good" : "bad"), dense(), make_prompt(tokens)));
  }
  must(daemon.client().lookup(dense(), make_prompt(40)));
  ASSERT_TRUE(eventually([&] { return daemon.stat("merged_files") == 40; }));
  order(daemon, "evict --writer bad");
  EXPECT_TRUE(restores(daemon.client(), dense(), make_prompt(40), 20));
}

// Keyed blocks named by their numbers, of 1 to 16 tokens.
class NumberedBlocks {
 public:
  NumberedBlocks(uint32_t begin, uint32_t end, bool are_linked) {
    for (uint32_t number = begin; number < end; ++number) {
      const uint64_t tokens = 1 + number % 16;
      keys.push_back(std::to_string(number));
      states_.push_back(make_state(dense(), make_prompt(tokens, number + 1)));
      sources_.push_back(sources_of(states_.back()));
      const std::string parent = are_linked && number > 0 ? std::to_string(number - 1) : "";
      blocks.push_back({keys.back(), parent, tokens, sources_.back()});
    }
  }

  // Those that are found must be right.
  size_t count_in(const Client& client) const {
    const std::vector<Hit> hits = must(client.get_blocks(dense(), keys));
    size_t found = 0;
    for (size_t i = 0; i < hits.size(); ++i) {
      if (hits[i].tokens() > 0) {
        EXPECT_EQ(must(read_like(hits[i], states_[i])), states_[i]) << keys[i];
        ++found;
      }
    }
    return found;
  }

  Keys keys;
  std::vector<KeyedBlock> blocks;

 private:
  std::vector<Tensors> states_;
  std::vector<std::vector<TensorSource>> sources_;
};

ON_EACH_TRANSPORT(Batches);

TEST_P(Batches, ShareAFileAndSendOnlyWhatIsNew) {
  for (const bool are_linked : {false, true}) {
    must(client_.put_blocks(dense(), NumberedBlocks(40, 60, are_linked).blocks));
    EXPECT_EQ(daemon_.block_files().size(), 1);
    const NumberedBlocks all(0, 128, are_linked);
    const std::vector<PutResult> results = must(client_.put_blocks(dense(), all.blocks));
    for (size_t i = 0; i < results.size(); ++i) {
      EXPECT_EQ(results[i].sent_bytes, i >= 40 && i < 60 ? 0 : all.blocks[i].tokens * kDenseTokenBytes) << i;
    }
    EXPECT_LE(daemon_.block_files().size(), 3);
    after_a_kill_and_a_rebuild(daemon_, [&] { EXPECT_EQ(all.count_in(client_), 128); });
    order(daemon_, "clear --all");
    ASSERT_TRUE(eventually([&] { return daemon_.block_files().empty(); }));
  }
}

TEST_P(Batches, ThatRaceAndOverlapAreAllStored) {
  for (uint32_t round = 0; round < 6; ++round) {
    const uint32_t first = round * 100;
    const bool are_linked = round % 2 == 0;
    std::vector<std::future<void>> writers;
    for (uint32_t begin = first; begin < first + 40; begin += 10) {
      writers.push_back(std::async(std::launch::async, [&, begin] {
        must(client_.put_blocks(dense(), NumberedBlocks(begin, begin + 40, are_linked).blocks));
      }));
    }
    for (std::future<void>& writer : writers) {
      writer.get();
    }
    EXPECT_EQ(NumberedBlocks(first, first + 70, are_linked).count_in(client_), 70);
  }
  after_a_kill_and_a_rebuild(daemon_,
                             [&] { EXPECT_EQ(NumberedBlocks(0, 600, false).count_in(client_), 6 * 70); });
}

TEST_P(Batches, LoseOnlyTheBlockThatIsEvicted) {
  const NumberedBlocks all(0, 20, false);
  must(client_.put_blocks(dense(), all.blocks));
  order(daemon_, "evict " + to_hex(must(client_.get_blocks(dense(), Keys{"7"})).at(0).match().prefix_id));
  order(daemon_, "flush");
  ASSERT_TRUE(eventually([&] { return daemon_.block_files().size() == 1; }));
  after_a_kill_and_a_rebuild(daemon_, [&] {
    EXPECT_THAT(must(client_.probe_blocks(dense(), Keys{"7"})), Each(0));
    EXPECT_EQ(all.count_in(client_), 19);
  });
}

TEST_P(Batches, NeverGiveASmallBlockThatIsDamaged) {
  const NumberedBlocks all(0, 20, false);
  must(client_.put_blocks(dense(), all.blocks));
  order(daemon_, "set scrub_interval never");
  flip_bit(daemon_.block_files().at(0), 10);
  const auto hits = must(client_.get_blocks(dense(), all.keys));
  EXPECT_TRUE(fails(read_like(hits.at(0), make_state(dense(), make_prompt(1, 1))), ErrorCode::Damaged));
  EXPECT_EQ(daemon_.stat("damaged_files"), 1);
  EXPECT_EQ(all.count_in(client_), 0);
}

TEST_P(Batches, EndTheirLeasesWithTheirHits) {
  const NumberedBlocks all(0, 20, false);
  must(client_.put_blocks(dense(), all.blocks));
  EXPECT_EQ(all.count_in(client_), 20);
  EXPECT_TRUE(eventually([&] { return daemon_.stat("leases") == 0 && daemon_.stat("held_bytes") == 0; }));
}

}  // namespace
}  // namespace statecache::test
