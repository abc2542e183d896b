// The tier's parts that need no server. The fleet suite has one.
#include <gmock/gmock.h>

#include <random>

#include "remote/bucket/upload_queue.h"
#include "remote/clears/clear_rules.h"
#include "remote/envelope.h"
#include "remote/names.h"
#include "support/assertions.h"
#include "support/files.h"

namespace statecache::test {
namespace {

using remote::ClearRules;
using remote::UploadQueue;

TEST(Envelope, EveryFlippedBitCutAndOtherNameIsDamage) {
  const std::string sealed = remote::seal("a", "some record");
  EXPECT_EQ(must(remote::unseal("a", sealed)), "some record");
  EXPECT_TRUE(fails(remote::unseal("b", sealed), ErrorCode::Damaged));
  for (size_t bit = 0; bit < 8 * sealed.size(); ++bit) {
    std::string flipped = sealed;
    flipped[bit / 8] = static_cast<char>(flipped[bit / 8] ^ (1 << (bit % 8)));
    EXPECT_TRUE(fails(remote::unseal("a", flipped), ErrorCode::Damaged)) << bit;
    EXPECT_TRUE(fails(remote::unseal("a", std::string_view(sealed).substr(0, bit / 8)), ErrorCode::Damaged));
  }
}

TEST(Names, ANamespaceCannotLeaveItsFolderOrPassForAnother) {
  const std::string odd = remote::folder_of_namespace("../other");
  EXPECT_THAT(odd, testing::MatchesRegex("x\\.[0-9a-f]{64}"));
  EXPECT_NE(remote::folder_of_namespace(odd), odd);
  EXPECT_NE(remote::folder_of_namespace("Chat"), remote::folder_of_namespace("chat"));
}

TEST(Names, ABundleShowsItsBlocksAndFitsAFileName) {
  const remote::BundleName name{7, std::vector(remote::kMaxBundleBlocks, remote::tag_of(Digest{0xab, 1}))};
  const std::string folder = remote::Folder({"chat", Digest{7}}, 99).bundles();
  EXPECT_LE(name.text().size(), 255);
  EXPECT_THAT(name.text(), testing::StartsWith("000000000007-ab01000000ab01"));
  EXPECT_EQ(remote::Place::parse(folder + name.text()).value_or(remote::Place()).tags, name.tags);
  for (const std::string& other :
       {name.text() + "ab01000000", name.text().substr(0, 30), name.text().substr(0, 13)}) {
    EXPECT_FALSE(remote::Place::parse(folder + other)) << other;
  }
}

TEST(Names, OnlyOursAreRecognized) {
  const remote::Folder folder({"chat", Digest{7}}, 99);
  for (const std::string& name : {folder.manifest(), folder.block({}), folder.keyed_block({}),
                                  folder.ends({}) + remote::End{"ab12", 5, {}}.name()}) {
    const remote::Place place = remote::Place::parse(name).value_or(remote::Place());
    EXPECT_EQ(place.namespace_folder, "chat") << name;
    EXPECT_EQ(place.manifest, Digest{7});
    EXPECT_EQ(place.generation, 99);
    EXPECT_FALSE(remote::Place::parse(name + ".bak"));
  }
  EXPECT_FALSE(remote::Place::parse("data/a/b/c/manifest"));
}

TEST(ClearRules, MergeInAnyOrderToTheLatestClearOfEachScope) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<ClearRules::Rule> all;
    for (int64_t generation = 1; generation <= 8; ++generation) {
      store::ModelFilter filter;
      if (random() % 4 != 0) {
        filter.namespace_name = random() % 2 == 0 ? "a" : "B";
      }
      if (random() % 4 != 0) {
        filter.manifest = Digest{static_cast<uint8_t>(random() % 2)};
      }
      all.push_back({filter, generation});
    }
    std::ranges::shuffle(all, random);
    ClearRules merged;
    for (const ClearRules::Rule& rule : all) {
      merged.merge(rule);
    }
    for (const store::ModelNamespace& scope :
         {store::ModelNamespace{"a", {0}}, {"a", {1}}, {"B", {0}}, {"c", {2}}}) {
      int64_t latest = 0;
      for (const ClearRules::Rule& rule : all) {
        latest = std::max(latest, rule.filter.matches(scope) ? rule.generation : 0);
      }
      ASSERT_EQ(merged.generation_of(scope), latest);
      ASSERT_EQ(merged.generation_of(remote::folder_of_namespace(scope.namespace_name), scope.manifest),
                latest);
    }
  }
}

TEST(ClearRules, ASlowClockStillGivesANewGenerationAndTheLimitClearsAll) {
  ClearRules rules;
  for (size_t i = 0; i < remote::kMaxClearRules; ++i) {
    rules.merge(rules.next({.namespace_name = std::to_string(i)}, 0));
  }
  EXPECT_EQ(rules.generation_of({"9", {}}), 10);
  EXPECT_EQ(rules.generation_of({"other", {}}), 0);
  rules.merge(rules.next({.namespace_name = "last"}, 0));
  EXPECT_EQ(rules.rules.size(), 1);
  EXPECT_GT(rules.generation_of({"other", {}}), remote::kMaxClearRules);
}

UploadQueue::Item take(UploadQueue& queue) {
  return queue.take().at(0);
}

void push(UploadQueue& queue, const store::PrefixRef& prefix, uint64_t reused_tokens = 0) {
  queue.push({&prefix, 1}, reused_tokens);
}

TEST(UploadQueue, KeepsWhatIsUnfinishedInOrderAndSkipsADamagedSlot) {
  const TempDir dir;
  {
    UploadQueue queue;
    must(queue.load(dir.path("uploads")));
    for (uint64_t tokens = 1; tokens <= 4; ++tokens) {
      push(queue, {.tokens = tokens}, tokens - 1);
    }
    queue.finish(take(queue));
    push(queue, {.tokens = 5}, 4);  // into the first slot
    EXPECT_EQ(take(queue).prefix.tokens, 2);
  }
  std::string content = read_file(dir.path("uploads"));
  content[2 * 64] ^= 1;
  write_file(dir.path("uploads"), content + "torn");

  UploadQueue queue;
  must(queue.load(dir.path("uploads")));
  ASSERT_EQ(queue.size(), 3);
  for (const uint64_t tokens : {2, 4, 5}) {
    const UploadQueue::Item item = take(queue);
    EXPECT_EQ(item.prefix.tokens, tokens);
    EXPECT_EQ(item.reused_tokens, tokens - 1);
  }
}

TEST(UploadQueue, GivesKeyedBlocksInBatchesAndPromptsAlone) {
  const TempDir dir;
  UploadQueue queue;
  must(queue.load(dir.path("uploads")));
  queue.push(std::vector<store::PrefixRef>(remote::kMaxUploadBatch + 2, {.is_keyed = true}));
  push(queue, {});
  push(queue, {.is_keyed = true});
  for (const size_t size : std::vector<size_t>{remote::kMaxUploadBatch, 2, 1, 1}) {
    EXPECT_EQ(queue.take().size(), size);
  }
}

TEST(UploadQueue, DropsTheOldestWhenFull) {
  const TempDir dir;
  UploadQueue queue;
  must(queue.load(dir.path("uploads")));
  for (uint64_t tokens = 1; tokens <= remote::kMaxQueuedUploads + 3; ++tokens) {
    push(queue, {.tokens = tokens});
  }
  EXPECT_EQ(queue.size(), remote::kMaxQueuedUploads);
  EXPECT_EQ(queue.dropped(), 3);
  EXPECT_EQ(take(queue).prefix.tokens, 4);
  EXPECT_EQ(read_file(dir.path("uploads")).size(), 64 * remote::kMaxQueuedUploads);
}

}  // namespace
}  // namespace statecache::test
