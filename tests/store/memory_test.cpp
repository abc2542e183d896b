// The memory tier, and the write budget.
#include "store/support.h"

namespace statecache::test {
namespace {

namespace fs = std::filesystem;

class MemoryTier : public ::testing::Test {
 protected:
  void put(const Prompt& prompt, const PutOptions& options = {}) const {
    must(client_.lookup(hybrid(), prompt));
    must(put_state(client_, hybrid(), prompt, options));
  }
  void reboot() {
    daemon_.kill();
    daemon_.empty_memory();
    daemon_.start();
  }

  Daemon daemon_{{.arguments = {"--capacity", "64M"}, .memory_capacity = "4M"}};
  const Client client_ = daemon_.client();
  const Prompt prompt_ = make_prompt(100);
};

TEST_F(MemoryTier, TakesPutsAndSurvivesAKill) {
  put(prompt_);
  EXPECT_GT(daemon_.stat("memory_only_bytes"), 0);
  EXPECT_EQ(daemon_.stat("disk_written_bytes"), 0);
  EXPECT_TRUE(daemon_.block_files().empty());
  daemon_.kill();
  daemon_.start();
  EXPECT_TRUE(restores(client_, hybrid(), prompt_, 100));
}

TEST_F(MemoryTier, ARebootGivesMissesAndTheStateCanBePutAgain) {
  put(make_prompt(40), {.sync = true});
  put(prompt_);
  EXPECT_TRUE(restores(client_, hybrid(), prompt_, 100));
  reboot();
  EXPECT_TRUE(restores(client_, hybrid(), prompt_, 40));
  put(prompt_);
  EXPECT_TRUE(restores(client_, hybrid(), prompt_, 100));
}

TEST_F(MemoryTier, ASyncedPutTakesItsPrefixToTheDisk) {
  put(make_prompt(40));
  put(prompt_, {.sync = true});
  reboot();
  EXPECT_TRUE(restores(client_, hybrid(), prompt_, 100));
}

TEST_F(MemoryTier, ASyncedPutOfWhatIsStoredTakesThatToTheDisk) {
  put(prompt_);
  put(prompt_, {.sync = true});
  reboot();
  EXPECT_TRUE(restores(client_, hybrid(), prompt_, 100));
}

TEST_F(MemoryTier, APinGoesToTheDisk) {
  put(prompt_);
  order(daemon_, "pin " + id_of(client_, hybrid(), prompt_));
  reboot();
  EXPECT_TRUE(restores(client_, hybrid(), prompt_, 100));
  EXPECT_GT(daemon_.stat("pinned_bytes"), 0);
}

TEST_F(MemoryTier, AFlushWritesItToTheDisk) {
  put(prompt_);
  EXPECT_TRUE(contains(order(daemon_, "flush"), R"("memory_only_bytes":0)"));
  reboot();
  EXPECT_TRUE(restores(client_, hybrid(), prompt_, 100));
}

TEST_F(MemoryTier, AStopWritesItToTheDiskAsTimeAllows) {
  for (const auto& [time, seed, tokens] : {std::tuple("20s", 1, 100), std::tuple("0", 2, 0)}) {
    order(daemon_, fmt::format("set memory_save_time {}", time));
    put(make_prompt(100, seed));
    ASSERT_EQ(daemon_.stop().status, 0);
    daemon_.empty_memory();
    daemon_.start();
    EXPECT_EQ(must(client_.probe(hybrid(), make_prompt(100, seed))).tokens, tokens);
  }
}

TEST_F(MemoryTier, AHitOutlastsTheMoveOfItsFiles) {
  put(prompt_);
  const Hit hit = must(client_.lookup(hybrid(), prompt_));
  order(daemon_, "flush");
  const Tensors state = make_state(hybrid(), prompt_);
  EXPECT_EQ(must(read_like(hit, state)), state);
}

TEST_F(MemoryTier, StaysWithinItsCapacityAndALargerPutGoesToTheDisk) {
  for (uint32_t seed = 1; seed < 60; ++seed) {
    put(make_prompt(1000, seed));
    ASSERT_LE(disk_usage(daemon_.memory_dir()), (4 << 20) + (64 << 10));
  }
  must(put_state(client_, dense(), make_prompt(6000)));
  EXPECT_TRUE(restores(client_, dense(), make_prompt(6000), 6000));
}

TEST_F(MemoryTier, AClearReachesIt) {
  put(prompt_);
  order(daemon_, "clear --all");
  EXPECT_TRUE(eventually([&] { return daemon_.stat("memory_only_bytes") == 0; }));
  daemon_.kill();
  daemon_.start();
  EXPECT_EQ(must(client_.probe(hybrid(), prompt_)).matched_tokens, 0);
}

TEST_F(MemoryTier, IsMadeAgainIfSomeoneEmptiesIt) {
  put(prompt_);
  daemon_.empty_memory();
  EXPECT_TRUE(eventually([&] { return must(client_.probe(hybrid(), prompt_)).tokens == 0; }));
  uint32_t seed = 1;
  EXPECT_TRUE(eventually([&] {
    return put_state(client_, hybrid(), make_prompt(20, ++seed)) &&
           !files_under(daemon_.memory_dir()).empty() && daemon_.stat("memory_only_bytes") > 0;
  }));
}

TEST_F(MemoryTier, TurningItOffKeepsTheDiskAndFreesTheMemory) {
  put(prompt_, {.sync = true});
  put(make_prompt(100, 2));
  daemon_.kill();
  daemon_.options().arguments = {"--memory-capacity", "off", "--memory-dir", "/dev/shm"};
  daemon_.start();
  EXPECT_TRUE(restores(client_, hybrid(), prompt_, 100));
  EXPECT_EQ(must(client_.probe(hybrid(), make_prompt(100, 2))).tokens, 0);
  EXPECT_TRUE(fs::is_empty(daemon_.memory_dir()));
}

TEST_F(MemoryTier, ASyncedPutBorrowsUpToADaysBudget) {
  order(daemon_, "set disk_write_budget 3M");
  must(put_state(client_, dense(), make_prompt(2000, 1), {.sync = true}));
  EXPECT_TRUE(fails(put_state(client_, dense(), make_prompt(2000, 2), {.sync = true}), ErrorCode::NoSpace,
                    "disk_write_budget"));
}

TEST_F(MemoryTier, APutThatNoTierCanHoldEvictsNothing) {
  order(daemon_, "set capacity 3M");
  put(prompt_, {.sync = true});
  put(make_prompt(100, 2));
  EXPECT_TRUE(fails(put_state(client_, dense(), make_prompt(4500)), ErrorCode::NoSpace));
  EXPECT_TRUE(fails(put_state(client_, dense(), make_prompt(3200), {.sync = true}), ErrorCode::NoSpace));
  EXPECT_TRUE(restores(client_, hybrid(), prompt_, 100));
  EXPECT_TRUE(restores(client_, hybrid(), make_prompt(100, 2), 100));
}

TEST(MemoryDir, MustBeOnATmpfs) {
  Daemon daemon({.arguments = {"--memory-capacity", "4M", "--memory-dir", "/proc"}, .started = false});
  ASSERT_FALSE(daemon.try_start());
  EXPECT_TRUE(contains(daemon.process().errors(), "expected a directory on a tmpfs"));
}

// It starts with a quarter of an hour's allowance, which is 1 MiB.
class WriteBudget : public ::testing::TestWithParam<std::string> {
 protected:
  int put_many(uint32_t first_seed) const {
    int stored = 0;
    for (uint32_t seed = first_seed; seed < first_seed + 100; ++seed) {
      must(client_.lookup(dense(), make_prompt(200, seed)));
      stored += put_state(client_, dense(), make_prompt(200, seed)) ? 1 : 0;
    }
    return stored;
  }

  Daemon daemon_{{.arguments = {"--disk-write-budget", "96M"}, .memory_capacity = GetParam()}};
  const Client client_ = daemon_.client();
};

TEST_P(WriteBudget, CapsWhatTheDisksTakeAndARestartGivesNoMore) {
  const int stored = put_many(1);
  EXPECT_TRUE(GetParam().empty() ? stored > 0 && stored < 10 : stored == 100) << stored;
  order(daemon_, "flush");
  EXPECT_GT(daemon_.stat("disk_written_bytes"), 0);
  daemon_.stop();
  daemon_.start();
  put_many(101);
  order(daemon_, "flush");
  EXPECT_LE(disk_usage(daemon_.data_dir() + "/blocks"), 1600 << 10);
}

INSTANTIATE_TEST_SUITE_P(, WriteBudget, ::testing::Values("", "4M"),
                         [](const auto& test) { return test.param.empty() ? "Alone" : "WithMemory"; });

}  // namespace
}  // namespace statecache::test
