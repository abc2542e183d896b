// The tree, the matcher and the budget, each alone: with no thread, no clock and no disk.
#include <gmock/gmock.h>

#include "client/fixture.h"
#include "store/index/extent_tree.h"
#include "store/read/prefix_matcher.h"
#include "store/space/space_budget.h"
#include "store/write/catalog.h"
#include "store/write/placement.h"
#include "util/sha256.h"

namespace statecache::store {
namespace {

using test::fails;
using test::must;

constexpr uint64_t kMiB = 1 << 20;

Digest key_of(std::string_view chain, uint64_t block) {
  return util::Sha256().raw(util::as_bytes(fmt::format("{} {}", chain, block))).finish();
}

class Tree : public ::testing::Test, public ExtentTree::Observer {
 protected:
  // One extent for each block of a prompt. The chain's name is also its namespace.
  void add_chain(const std::string& name, uint64_t begin, uint64_t end) {
    for (uint64_t block = begin; block < end; ++block) {
      ExtentRecord record{.metadata = {.tokens = {block, block + 1}},
                          .parent = block == 0 ? Digest{} : key_of(name, block - 1),
                          .file = {.id = ++last_file_id_, .bytes = 4096},
                          .nodes = {{key_of(name, block), static_cast<uint32_t>(block + 1)}}};
      tree_.add({name}, ExtentPtr(new Extent(std::move(record))), {}, ExtentTree::Origin::Index);
    }
  }

  Extent* unreachable_leaf() {
    return tree_.unreachable_leaf([](const Extent&) { return true; });
  }

  void on_added(Extent& /*extent*/) override {}
  void on_links_changed(Extent& /*extent*/) override {}
  void on_removed(Extent& /*extent*/) override { ++removed_; }
  void on_unloaded_bytes(const ModelNamespace& /*scope*/, int64_t /*change*/) override {}

  uint64_t last_file_id_ = 0;
  uint64_t removed_ = 0;
  ExtentMap map_;
  IndexBatch batch_;
  RemovalHistory history_{16};
  ExtentTree tree_{map_, batch_, history_, *this};
};

TEST_F(Tree, GivesUpALostChainTailFirstAndNeverSearchesItTwice) {
  constexpr uint64_t kBlocks = 32768;
  add_chain("a", 0, kBlocks);
  EXPECT_EQ(unreachable_leaf(), nullptr);
  tree_.remove(*map_.find(key_of("a", 0)).extent, StopReason::Damaged);
  EXPECT_EQ(removed_, 1);
  const std::shared_ptr<ModelTree> model = tree_.models().at({"a"});
  for (uint64_t block = kBlocks - 1; block > 0; --block) {
    Extent* leaf = unreachable_leaf();
    ASSERT_NE(leaf, nullptr);
    ASSERT_EQ(leaf->tokens.begin, block);
    const Extent* parent = leaf->tree.parent;
    tree_.remove(*leaf, StopReason::Evicted);
    ASSERT_EQ(model->cursor, parent);
  }
  EXPECT_EQ(unreachable_leaf(), nullptr);
  EXPECT_EQ(tree_.totals().files(), 0);
}

TEST_F(Tree, LinksExtentsThatArriveBeforeTheirParent) {
  add_chain("a", 5, 10);
  ASSERT_NE(unreachable_leaf(), nullptr);
  EXPECT_FALSE(tree_.path_to(map_.find(key_of("a", 9)), 10));
  add_chain("a", 0, 5);
  EXPECT_EQ(unreachable_leaf(), nullptr);
  EXPECT_EQ(tree_.path_to(map_.find(key_of("a", 9)), 10).value().steps.size(), 10);
}

TEST_F(Tree, HidesAClearedModelAtOnceAndRemovesItInSteps) {
  constexpr uint64_t kBlocks = 10 * kNodesPerStep;
  add_chain("a", 0, kBlocks);
  add_chain("b", 0, 3);
  EXPECT_EQ(tree_.detach({"a"}).files, kBlocks);
  EXPECT_EQ(removed_, 0);
  EXPECT_FALSE(map_.find(key_of("a", 0)));
  EXPECT_TRUE(map_.find(key_of("b", 2)));

  // A put after the clear takes over the keys, and the steps leave it alone.
  add_chain("a", 0, 2);
  for (bool has_more = true; has_more;) {
    const uint64_t before = removed_;
    has_more = tree_.remove_detached();
    EXPECT_LE(removed_ - before, kNodesPerStep);
  }
  EXPECT_EQ(removed_, kBlocks);
  EXPECT_EQ(tree_.totals().files(), 5);
  EXPECT_TRUE(map_.find(key_of("a", 1)));
  EXPECT_FALSE(map_.find(key_of("a", 2)));
}

// One extent with all of a prompt's blocks.
class OneExtent : public ExtentSource {
 public:
  explicit OneExtent(const KeyedPrompt& prompt) {
    ExtentRecord record{.metadata = {.tokens = {0, prompt.length()},
                                     .end_key = prompt.blocks().back().key_at(prompt.length())}};
    for (const Block& block : prompt.blocks()) {
      const Range range = block.range();
      record.nodes.push_back({block.key_at(range.begin + 1), static_cast<uint32_t>(range.end),
                              static_cast<uint32_t>(record.nodes.size())});
      footer_->blocks.push_back({.metadata = {.tokens = range},
                                 .parent_key = block.parent_key(),
                                 .block_begin = range.begin,
                                 .span = block.span(range)});
    }
    extent_ = new Extent(std::move(record));
  }

  Result<NodeRef> find(const Digest& key) override {
    if (!is_stored) {
      return NodeRef();
    }
    const auto node = std::ranges::find(extent_->nodes, key, &Node::key);
    return node == extent_->nodes.end()
               ? NodeRef()
               : NodeRef{extent_, static_cast<uint32_t>(node - extent_->nodes.begin())};
  }
  Attachments attachments_of(const Extent& /*extent*/) override { return nullptr; }
  Result<FooterCache::FooterPtr> footer_of(const ExtentPtr& /*extent*/) override {
    ++footer_reads;
    return FooterCache::FooterPtr(footer_);
  }

  const Extent& extent() const { return *extent_; }
  FinishedFile file() const { return {.footer = footer_}; }

  bool is_stored = true;
  int footer_reads = 0;

 private:
  ExtentPtr extent_;
  std::shared_ptr<Footer> footer_ = std::make_shared<Footer>();
};

TEST(Matcher, FindsWhereAnyPromptPartsAndReadsTokensOnlyThere) {
  const Manifest manifest = test::dense();
  const ModelNamespace scope{"a", manifest.id()};
  const Prompt stored = test::make_prompt(100);
  OneExtent source(KeyedPrompt(scope, manifest, stored));
  const auto reach_of = [&](const Prompt& prompt) {
    source.footer_reads = 0;
    Path path;
    must(walk(source, KeyedPrompt(scope, manifest, prompt).blocks(), path));
    return path.reach();
  };
  for (uint64_t shared = 0; shared < 100; ++shared) {
    EXPECT_EQ(reach_of(test::branch(stored, shared, 120)), shared);
    EXPECT_LE(source.footer_reads, 1);
    EXPECT_EQ(reach_of(test::make_prompt(shared + 1)), shared + 1);
  }
  EXPECT_EQ(reach_of(test::make_prompt(120)), 100);
  EXPECT_EQ(source.footer_reads, 0);
}

TEST(Placement, NeverDisplacesWhatARacingPutStoredAfterItsWalk) {
  const Manifest manifest = test::dense();
  const Prompt prompt = test::make_prompt(100);
  const KeyedPrompt keyed({"a", manifest.id()}, manifest, prompt);
  OneExtent racer(keyed);
  Placement placement(racer, 0);
  Path path;
  racer.is_stored = false;
  must(placement.walk(keyed.blocks(), path));
  racer.is_stored = true;
  must(placement.add_rows(racer.file(), keyed.blocks(), 0, {}, path));
  EXPECT_FALSE(placement.may_displace(racer.extent(), 0, 0));
  // Without that first node it would be out of reach.
  EXPECT_TRUE(placement.may_displace(racer.extent(), 0, 1));
}

TEST(RacingPuts, KeepTheFirstOfTwoCheckpointsThatWerePlacedAtOnce) {
  const Settings settings{.capacity_bytes = 1000 * kMiB};
  SpaceBudget budget(std::make_shared<const Settings>(settings));
  util::Event committer;
  RefTracker refs(budget, committer);
  SharedCounters counters;
  ExtentMap map;
  RemovalHistory history(16);
  const ManifestRegistry manifests([] { return ""; });
  Catalog catalog(map, history, manifests, budget, refs, counters, settings);

  const Manifest manifest = test::dense();
  const ModelNamespace scope{"a", manifest.id()};
  const Prompt prompt = test::make_prompt(100);
  const KeyedPrompt keyed(scope, manifest, prompt);
  OneExtent source(keyed);
  catalog.tree().add(scope, must(source.find(source.extent().nodes[0].key)).extent, {},
                     ExtentTree::Origin::New);

  const auto footer = std::make_shared<Footer>();
  footer->blocks.push_back({.metadata = {.kind = ExtentKind::Checkpoint, .tokens = {0, 100}}});
  const auto place = [&](Placement& placement, uint64_t file_id) {
    Path path;
    must(placement.walk(keyed.blocks(), path));
    placement.add_attachment({.info = {.id = file_id, .bytes = 4096}, .footer = footer}, path);
    placement.access = {
        .keys = {1}, .uses = {{placement.groups().at(0).new_attachments.at(0)}}, .path = path};
  };
  Placement first(source, 0);
  Placement second(source, 0);
  place(first, 1);
  place(second, 2);
  EXPECT_EQ(must(catalog.apply(scope, first)).size(), 1);
  ASSERT_TRUE(catalog.can_apply(second));
  EXPECT_EQ(must(catalog.apply(scope, second)).size(), 0);
  EXPECT_EQ(catalog.tree().totals().files(), 2);
  EXPECT_FALSE(second.access.value().uses[0].extent->tree.is_queued);
}

class FullBudget : public ::testing::Test {
 protected:
  FullBudget() { budget_.add_file("a", 0, 1000 * kMiB); }

  SpaceBudget budget_{std::make_shared<const Settings>(Settings{.capacity_bytes = 1000 * kMiB})};
  Reservation put_{"a"};
};

TEST_F(FullBudget, ReservesAtOnceAndLetsAPutWriteAsFilesAreDeleted) {
  must(budget_.reserve(put_, Tier::Disk, 416 * kMiB));
  EXPECT_TRUE(budget_.surplus().is_due());
  EXPECT_FALSE(must(budget_.claim(put_, 0, kMiB)));
  budget_.free_file("a", 0, 500 * kMiB);
  EXPECT_FALSE(budget_.surplus().is_due());
  EXPECT_FALSE(must(budget_.claim(put_, 0, kMiB)));
  budget_.note_deleted(0, 10 * kMiB);
  EXPECT_TRUE(must(budget_.claim(put_, 0, kMiB)));
  EXPECT_FALSE(must(budget_.claim(put_, 0, 10 * kMiB)));
  budget_.cancel(put_);
  EXPECT_EQ(put_.space.volumes[0].claimed_bytes, kMiB);
}

TEST_F(FullBudget, RefusesWhatNoEvictionCouldMakeRoomFor) {
  budget_.adjust_held("a", 500 * kMiB);
  Reservation other{"a"};
  must(budget_.reserve(other, Tier::Disk, 200 * kMiB));
  EXPECT_TRUE(fails(budget_.reserve(put_, Tier::Disk, 301 * kMiB), ErrorCode::NoSpace));
  budget_.cancel(other);
  must(budget_.reserve(put_, Tier::Disk, 301 * kMiB));
}

}  // namespace
}  // namespace statecache::store
