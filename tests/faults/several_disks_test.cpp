// One of several disks stalls or fills up.
#include <list>

#include "faults/ledger.h"
#include "faults/small_disk.h"
#include "store/disks.h"

namespace statecache::test {
namespace {

using namespace std::chrono_literals;

ON_EACH_DISK(FailingDisk);

TEST_P(FailingDisk, ThatStallsCostsOnlyItsOwnBlocksAndOnlyMeanwhile) {
  const FaultyDisk shim(daemon_);
  daemon_.start();
  put_all();
  const size_t left = kPrompts - files_on(GetParam());
  ("/data/" + GetParam()).copy(shim->stalled_path_part.data(), shim->stalled_path_part.size() - 1);
  shim->stalled = true;
  // More than the daemon has threads for.
  for (uint32_t seed = 1; seed <= 10; ++seed) {
    (void)put_state(client_, dense(), make_prompt(200, seed), {.timeout = 50ms});
  }
  EXPECT_TRUE(becomes(GetParam(), "stalled"));
  EXPECT_EQ(count_hits(), left);
  if (status_of(GetParam()).at("has_index") == false) {
    EXPECT_TRUE(takes_a_put(20)) << daemon_.process().errors();
  }
  shim->stalled = false;
  EXPECT_TRUE(becomes(GetParam(), "serving"));
  EXPECT_EQ(count_hits(), kPrompts);
  EXPECT_TRUE(takes_a_put(21));
}

TEST_P(FailingDisk, ThatIsFullLeavesThePutsToTheOthers) {
  const SmallFileSystem disk(daemon_.disk(GetParam()), "12m");
  if (!disk.is_mounted()) {
    GTEST_SKIP() << "mounting a tmpfs needs root";
  }
  daemon_.start();
  put_all();
  const size_t left = kPrompts - files_on(GetParam());
  for (uint32_t seed = 1; seed <= 20; ++seed) {
    disk.fill();
    ASSERT_TRUE(takes_a_put(seed)) << daemon_.process().errors();
  }
  EXPECT_TRUE(eventually([&] { return status_of(GetParam()).at("state") != "serving"; }));
  EXPECT_GE(count_hits(), left);
  disk.free();
  EXPECT_TRUE(becomes(GetParam(), "serving"));
  restart_with(kThreeDisks);
  EXPECT_TRUE(restores(client_, dense(), make_prompt(200, 20), 200));
}

TEST(MemoryAndTwoDisks, ADrainThatStallsHoldsUpNoSyncedPut) {
  Daemon daemon({.arguments = {"--extent-size", "0"},
                 .started = false,
                 .disks = {"one", "two"},
                 .memory_capacity = "4M"});
  const FaultyDisk shim(daemon);
  daemon.start();
  must(put_state(daemon.client(), dense(), make_prompt(200), {.sync = true}));
  std::string_view("/data/two/blocks")
      .copy(shim->stalled_path_part.data(), shim->stalled_path_part.size() - 1);
  shim->stalled = true;
  order(daemon, "drain --disk " + daemon.disk("two"));
  ASSERT_TRUE(eventually([&] { return contains(daemon.admin("status"), R"("stalled")"); }));
  must(put_state(daemon.client(), dense(), make_prompt(200, 2), {.sync = true}));
}

TEST(MemoryAndThreeDisks, FillAndEmptyUnderLoad) {
  Daemon daemon(
      {.arguments = {"--capacity", "1G"}, .started = false, .disks = kThreeDisks, .memory_capacity = "1M"});
  std::list<SmallFileSystem> disks;
  for (const std::string& path :
       {daemon.disk("one"), daemon.disk("two"), daemon.disk("three"), daemon.memory_dir()}) {
    if (!disks.emplace_back(path, "12m").is_mounted()) {
      GTEST_SKIP() << "mounting a tmpfs needs root";
    }
  }
  daemon.start();
  Ledger ledger(daemon, fault_seed(), true);
  std::mt19937_64 random(fault_seed());
  ledger.run_during([&] {
    for (int cycle = 0; cycle < (is_long_run() ? 40 : 5); ++cycle) {
      for (const SmallFileSystem& disk : disks) {
        if (cycle == 0 || random() % 2 == 0) {
          disk.fill();
        }
      }
      std::this_thread::sleep_for(200ms);
      std::ranges::for_each(disks, &SmallFileSystem::free);
      const uint64_t puts = daemon.stat("puts");
      EXPECT_TRUE(eventually([&] { return daemon.stat("puts") > puts + 50; })) << daemon.process().errors();
    }
  });
  ledger.audit({});
  daemon.kill();
  daemon.start();
  ledger.audit({});
}

}  // namespace
}  // namespace statecache::test
