// Retentions, through the real daemon.
#include <gmock/gmock.h>

#include <thread>

#include "store/support.h"

namespace statecache::test {
namespace {

using std::chrono::milliseconds;

class Retentions : public ::testing::Test {
 protected:
  // Twice the capacity, which under LRU leaves nothing older.
  void flood() {
    for (const uint32_t last = seed_ + 32; seed_ < last; ++seed_) {
      must(put_state(client_, dense(), make_prompt(1024, seed_)));
    }
  }
  uint64_t stored(const Prompt& prompt) const { return must(client_.probe(dense(), prompt)).tokens; }
  Result<uint64_t> put_and_retain(const std::string& name, const Prompt& prompt, RetainOptions options = {}) {
    must(put_state(client_, dense(), prompt));
    return client_.retain(name, manifests_, prompt, options);
  }

  Daemon daemon_{{.arguments = {"--capacity", "16MiB", "--eviction", "lru"}}};
  Client client_ = daemon_.client();
  std::vector<Manifest> manifests_ = {dense()};
  Prompt prompt_ = make_prompt(1024, 1);  // 1 MiB
  uint32_t seed_ = 100;
};

TEST_F(Retentions, LastUntilEachNameIsReleased) {
  EXPECT_EQ(must(put_and_retain("a", prompt_)), 1024);
  EXPECT_EQ(must(client_.retain("b", manifests_, branch(prompt_, 512, 600))), 512);
  flood();
  EXPECT_TRUE(restores(client_, dense(), prompt_, 1024));
  EXPECT_EQ(daemon_.stat("lookups"), 1);
  must(client_.release("a"));
  must(client_.release("never used"));
  flood();
  EXPECT_GE(stored(prompt_), 512);
  EXPECT_LT(stored(prompt_), 1024);
  must(client_.release("b"));
  flood();
  EXPECT_EQ(stored(prompt_), 0);
}

TEST_F(Retentions, EndInTimeAndAreNeverShortened) {
  const Prompt other = make_prompt(1024, 2);
  must(put_and_retain("short", prompt_, {.duration = milliseconds(1)}));
  must(put_and_retain("long", other));
  must(client_.retain("long", manifests_, other, {.duration = milliseconds(1)}));
  std::this_thread::sleep_for(milliseconds(2));
  flood();
  EXPECT_EQ(stored(prompt_), 0);
  EXPECT_EQ(stored(other), 1024);
}

TEST_F(Retentions, HoldAQuarterOfTheCapacityAtMost) {
  for (uint32_t seed = 1; seed <= 3; ++seed) {
    must(put_and_retain("all", make_prompt(1024, seed)));
  }
  const Prompt fourth = make_prompt(1024, 4);
  EXPECT_EQ(put_and_retain("all", fourth).error().code, ErrorCode::NoSpace);
  must(client_.retain("again", manifests_, prompt_));
  // What is removed counts no more.
  order(daemon_, "evict " + id_of(client_, dense(), make_prompt(1024, 2)));
  must(client_.retain("all", manifests_, fourth));
}

TEST_F(Retentions, GiveWayToAPutThatNeedsTheRoomAndToATimeToLive) {
  must(put_and_retain("a", make_prompt(3072, 1)));
  const Prompt huge = make_prompt(11'500, 2);
  must(put_state(client_, dense(), huge));
  // The put filled the store, and only then did the index grow by its entries, which are up to 1 MiB with the
  // room to compact them. That space comes from the put's own tail, since all older state is retained.
  EXPECT_GT(stored(huge), 10'000);
  EXPECT_LT(stored(make_prompt(3072, 1)), 3072);

  must(put_and_retain("a", prompt_));
  order(daemon_, "set time_to_live 1s");
  EXPECT_TRUE(eventually([&] { return daemon_.stat("blocks") == 0; }));
}

TEST_F(Retentions, FollowAMerge) {
  for (uint64_t tokens = 5; tokens <= 200; tokens += 5) {
    must(put_state(client_, dense(), make_prompt(tokens)));
  }
  must(client_.retain("chat", manifests_, make_prompt(200)));
  ASSERT_TRUE(eventually(
      [&] { return client_.lookup(dense(), make_prompt(200)) && daemon_.stat("merged_files") >= 32; }));
  flood();
  EXPECT_EQ(stored(make_prompt(200)), 200);
  must(client_.release("chat"));
  flood();
  EXPECT_EQ(stored(make_prompt(200)), 0);
}

TEST_F(Retentions, CoverKeyedBlocksAndCheckpoints) {
  const Tensors state = make_state(dense(), make_prompt(16));
  const auto sources = sources_of(state);
  const std::vector<std::string> keys = {"kept", "absent"};
  for (const char* key : {"kept", "other"}) {
    const KeyedBlock block{key, "", 16, sources};
    must(client_.put_blocks(dense(), {&block, 1}));
  }
  EXPECT_EQ(must(client_.retain_blocks("a", dense(), keys)), 16);
  must(put_state(client_, hybrid(), make_prompt(40)));
  EXPECT_EQ(must(client_.retain("a", std::vector{hybrid()}, make_prompt(50))), 40);
  flood();
  EXPECT_THAT(must(client_.probe_blocks(dense(), std::vector<std::string>{"kept", "other"})),
              ::testing::ElementsAre(16, 0));
  EXPECT_TRUE(restores(client_, hybrid(), make_prompt(40), 40));
}

TEST_F(Retentions, RefuseABadNameOrDuration) {
  for (const std::string& name : {std::string(), std::string(257, 'n')}) {
    EXPECT_THAT(client_.retain(name, manifests_, prompt_).error().message, ::testing::HasSubstr("1 to 256"));
    EXPECT_EQ(client_.release(name).error().code, ErrorCode::InvalidArgument);
  }
  for (const milliseconds duration : {milliseconds(-1), milliseconds(3'600'001), milliseconds::max()}) {
    EXPECT_THAT(client_.retain("a", manifests_, prompt_, {duration}).error().message,
                ::testing::HasSubstr("1 to 3600000"));
  }
}

}  // namespace
}  // namespace statecache::test
