#include "eviction/ghost_caches.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace statecache::test {
namespace {

using eviction::kGhostSizes;

// Cells this large are all sampled. Long runs of hits, which evict nothing, alternate with runs of new
// prompts.
TEST(GhostCaches, HitWhatListsOfTheirSizesHitUnderLru) {
  constexpr uint64_t kCellBytes = 1 << 20;
  constexpr uint64_t kDiskCells = 400;
  constexpr uint64_t kPromptCells = 8;
  eviction::GhostCaches caches;
  caches.configure(kDiskCells * kCellBytes, 0, eviction::Policy::Lru);
  eviction::ReuseTracker tracker;
  const eviction::EvictionRank rank;
  std::array<std::vector<uint64_t>, kGhostSizes.size()> lists;
  std::array<uint64_t, kGhostSizes.size()> hits{};
  std::mt19937_64 random(1);
  for (int64_t request = 1; request <= 4000; ++request) {
    const bool is_put = request / 500 % 2 == 0;
    const uint64_t first_key = random() % 300 * kPromptCells;
    std::vector<eviction::Cell> cells;
    for (uint64_t key = first_key; key < first_key + kPromptCells; ++key) {
      cells.push_back({.key = key, .tokens = 1, .is_asked = true, .is_stored = is_put});
    }
    caches.note({cells, {&rank, 1}, kCellBytes, kCellBytes, request * 100}, tracker);

    for (size_t size = 0; size < lists.size(); ++size) {
      std::vector<uint64_t>& list = lists[size];
      for (uint64_t key = first_key + kPromptCells; key-- > first_key;) {
        const size_t found = std::erase(list, key);
        hits[size] += found;
        if (found > 0 || is_put) {
          list.insert(list.begin(), key);
        }
      }
      list.resize(std::min(list.size(), static_cast<size_t>(kGhostSizes[size] * kDiskCells)));
    }
    ASSERT_EQ(caches.counts().hit_tokens, hits) << "at request " << request;
  }
  EXPECT_LT(hits.front(), hits.back());
}

}  // namespace
}  // namespace statecache::test
