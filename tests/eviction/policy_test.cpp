// The default policy beside LRU, on traffic that it wasn't tuned on. The table in docs/eviction.md is this
// output.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <map>

#include "eviction/reuse_tracker.h"
#include "eviction/write_budget.h"
#include "workloads.h"

namespace statecache::test {
namespace {

using eviction::Policy;

// `gain` is what the default must add to LRU's hit rate at the smallest size.
void compare(std::string_view name, const Workload& workload, double gain) {
  const eviction::Trace trace = workload.trace();
  for (const uint64_t blocks : {500, 1500, 5000}) {
    const double learned = eviction::replay(trace, {blocks}, Policy::Default).whole.rate();
    const double lru = eviction::replay(trace, {blocks}, Policy::Lru).whole.rate();
    const double belady = eviction::replay_with_foresight(trace, {blocks}).whole.rate();
    fmt::print("{}, {} blocks: default {:.1f}, LRU {:.1f}, Belady {:.1f}\n", name, blocks, 100 * learned,
               100 * lru, 100 * belady);
    EXPECT_GE(learned, lru + (blocks == 500 ? gain : -0.005)) << blocks;
    EXPECT_LE(learned, belady);
  }
}

TEST(Policy, Chats) {
  compare("chats", Workload().chats(4000, 200), 0.01);
}

TEST(Policy, ChatsBesideAScan) {
  compare("scan", Workload().chats(3000, 100).with_scan(3), 0.05);
}

TEST(Policy, ALoopThatIsLargerThanTheStore) {
  compare("loop", Workload().loop(4000, 200), 0.1);
}

TEST(Policy, Agents) {
  compare("agents", Workload().agents(2000, 30), 0);
}

TEST(Policy, PopularDocuments) {
  compare("documents", Workload().popular(4000, 800), 0.01);
}

TEST(Policy, AWorkloadThatShifts) {
  compare("shifting",
          Workload().loop(1500, 200).chats(1500, 100).popular(1500, 400).agents(1000, 20).popular(1500, 400),
          0.01);
}

TEST(Policy, MemorySparesTheDiskWhatIsUsedOnce) {
  const eviction::Trace trace = Workload().chats(4000, 200).with_scan(3).trace();
  const eviction::Replay alone = eviction::replay(trace, {1500}, Policy::Default);
  const eviction::Replay tiered = eviction::replay(trace, {1500, 300}, Policy::Default);
  EXPECT_LT(tiered.written_blocks, alone.written_blocks * 2 / 5);
  EXPECT_GE(tiered.whole.rate(), alone.whole.rate());
}

TEST(WriteBudget, GoesToTheLikeliestReuses) {
  eviction::WriteBudget budget;
  budget.set_daily_limit(86400, 0);
  std::map<float, double> written;
  for (int second = 0; second < 86400; second += 2) {
    for (const float chance : {0.01F, 0.1F, 0.9F}) {
      if (const uint64_t amount = chance > 0.5 ? 1 : 4; budget.consider(amount, chance, second)) {
        budget.spend(amount, second);
        written[chance] += static_cast<double>(amount) / 86400;
      }
    }
  }
  EXPECT_NEAR(written[0.9F], 0.5, 0.001);
  EXPECT_NEAR(written[0.1F], 0.5, 0.02);
  EXPECT_NEAR(written[0.01F], 0, 0.01);
}

TEST(WriteBudget, SavesUpNoMoreThanAnHourAndAClockThatGoesBackAddsNothing) {
  eviction::WriteBudget budget;
  budget.set_daily_limit(86400, 0);
  EXPECT_EQ(budget.balance(1e6), 3600);
  budget.spend(3600, 1e6);
  EXPECT_EQ(budget.balance(0), 0);
  EXPECT_TRUE(budget.can_borrow(86400, 0));
  EXPECT_FALSE(budget.can_borrow(86401, 0));
}

TEST(ReuseTracker, StaysWithinItsHistory) {
  eviction::ReuseTracker tracker;
  tracker.fit(10, 0);
  std::mt19937_64 random(1);
  for (int i = 0; i < 5000; ++i) {
    const uint64_t keys[] = {random(), random()};
    tracker.note_lookup({keys});
  }
  EXPECT_EQ(tracker.state().history.size(), 256);
  EXPECT_EQ(tracker.state().samples.size(), 128);
}

}  // namespace
}  // namespace statecache::test
