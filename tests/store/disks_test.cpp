#include "store/disks.h"

#include <sys/statvfs.h>

namespace statecache::test {
namespace {

namespace fs = std::filesystem;

TEST_F(SeveralDisks, OnePrefixLiesOnAllAndTheirOrderDoesNotMatter) {
  daemon_.start();
  must(put_state(client_, dense(), make_prompt(480)));
  for (const std::string& disk : kThreeDisks) {
    EXPECT_NEAR(files_on(disk), 10, 2) << disk;
  }
  restart_with({"three", "one", "two"});
  EXPECT_TRUE(restores(client_, dense(), make_prompt(480), 480));
  EXPECT_EQ(daemon_.stat("index_rebuilds"), 0);
}

TEST_F(SeveralDisks, EachStaysWithinItsOwnCapacity) {
  daemon_.options().arguments = {"--capacity", "4M", "--capacity", "2M", "--capacity", "8M"};
  daemon_.start();
  for (uint32_t seed = 1; seed < 200; ++seed) {
    must(put_state(client_, dense(), make_prompt(200, seed)));
  }
  for (const auto& [disk, bytes] :
       {std::pair("one", 4 << 20), std::pair("two", 2 << 20), std::pair("three", 8 << 20)}) {
    EXPECT_LE(disk_usage(daemon_.disk(disk)), bytes) << disk;
    EXPECT_GE(disk_usage(daemon_.disk(disk)), bytes / 3) << disk;
  }
}

TEST_F(SeveralDisks, ACapacityMayBeAPercentage) {
  daemon_.options().arguments = {"--capacity", "10%"};
  daemon_.start();
  struct statvfs space {};
  ASSERT_EQ(::statvfs(daemon_.data_dir().c_str(), &space), 0);
  EXPECT_NEAR(status_of("two").at("capacity_bytes").get<double>(), space.f_blocks * space.f_frsize / 10.0,
              4096);
}

TEST_F(SeveralDisks, OneCanBeAddedToAStoreThatHadOne) {
  daemon_.options().disks = {"two"};
  daemon_.start();
  put_all();
  restart_with(kThreeDisks);
  EXPECT_EQ(count_hits(), kPrompts);
  EXPECT_TRUE(takes_a_put(1));
  EXPECT_GT(files_on("one"), 0);
  EXPECT_EQ(status_of("two").at("has_index"), true);
}

TEST_F(SeveralDisks, ADirectoryOfAnotherStoreIsRefusedAndLeftAlone) {
  for (const char* disk : {"one", "two"}) {
    daemon_.options().disks = {disk};
    daemon_.start();
    put_all();
    daemon_.stop();
  }
  const auto before = content_of(daemon_.data_dir());
  daemon_.options().disks = {"one", "two"};
  ASSERT_FALSE(daemon_.try_start());
  EXPECT_TRUE(contains(daemon_.process().errors(), "belong to different stores"));
  EXPECT_TRUE(content_of(daemon_.data_dir()) == before);
}

TEST_F(SeveralDisks, AClearHoldsWhenADiskComesBack) {
  daemon_.start();
  put_all();
  restart_with({"one", "two"});
  order(daemon_, "clear --all");
  fs::remove_all(daemon_.disk("one") + "/index");
  restart_with(kThreeDisks);
  EXPECT_EQ(count_hits(), 0);
}

TEST_F(SeveralDisks, FsckTakesThemAllAndRefusesFewer) {
  daemon_.start();
  put_all();
  daemon_.stop();
  std::vector<std::string> command = daemon_.store_flags();
  command.insert(command.begin(), {program_path("statecached"), "--fsck", "check"});
  const ProcessResult all = run_program(command);
  EXPECT_EQ(all.status, 0) << all.out << all.err;
  EXPECT_TRUE(contains(fsck(daemon_.disk("one"), "repair").err, "the store has 3 directories"));
}

TEST_F(SeveralDisks, ASnapshotOpensAsOneDirectory) {
  daemon_.start();
  put_all();
  order(daemon_, "snapshot " + daemon_.disk("copy"));
  restart_with({"copy"});
  EXPECT_EQ(count_hits(), kPrompts);
}

TEST_F(SeveralDisks, AShortOutageCostsNoPinAndKeepsNoEvictedFile) {
  daemon_.start();
  put_all();
  must(put_state(daemon_.client(), dense(), make_prompt(96)));
  order(daemon_, "pin " + id_of(client_, dense(), make_prompt(96)));
  fs::rename(daemon_.disk("two"), daemon_.disk("away"));
  ASSERT_TRUE(becomes("two", "gone"));
  EXPECT_TRUE(fails(put_state(client_, dense(), make_prompt(96)), ErrorCode::Busy, "is gone"));
  order(daemon_, "evict --writer writer");
  fs::rename(daemon_.disk("away"), daemon_.disk("two"));
  ASSERT_TRUE(becomes("two", "serving"));
  EXPECT_TRUE(restores(client_, dense(), make_prompt(96), 96));
  EXPECT_TRUE(eventually([&] { return files_on("one") + files_on("two") + files_on("three") == 6; }));
  EXPECT_EQ(daemon_.stat("pins"), 1);
}

TEST_F(SeveralDisks, AReadBeforeAnOutageIsNoticedDropsNothing) {
  daemon_.start();
  put_all();
  fs::rename(daemon_.disk("two"), daemon_.disk("away"));
  order(daemon_, "verify");
  fs::rename(daemon_.disk("away"), daemon_.disk("two"));
  ASSERT_TRUE(becomes("two", "serving"));
  EXPECT_EQ(count_hits(), kPrompts);
  EXPECT_EQ(daemon_.stat("damaged_files"), 0);
}

TEST_F(SeveralDisks, ADrainWithNowhereToGoEvictsNothing) {
  daemon_.start();
  put_all();
  order(daemon_, "set min_free 100T");
  order(daemon_, "drain --disk " + daemon_.disk("two"));
  order(daemon_, "set capacity 63M");
  EXPECT_EQ(count_hits(), kPrompts);
}

TEST_F(SeveralDisks, ADrainSpendsNoWriteBudget) {
  daemon_.start();
  must(put_state(client_, dense(), make_prompt(6000)));
  order(daemon_, "set disk_write_budget 1M");
  order(daemon_, "drain --disk " + daemon_.disk("two"));
  ASSERT_TRUE(eventually([&] { return files_on("two") == 0; }));
  must(put_state(client_, dense(), make_prompt(1, 2)));
}

TEST_F(SeveralDisks, OneThatFailsIsRememberedHoweverItsPathIsWritten) {
  const std::vector<std::string> disks = {"one", "two/", "three"};
  daemon_.start();
  daemon_.stop();
  fs::remove_all(daemon_.disk("two"));
  write_file(daemon_.disk("two"), "no directory");
  restart_with(disks);
  EXPECT_EQ(status_of("two").at("state"), "gone");
  // An empty directory there is a mount point, and no new disk.
  fs::remove(daemon_.disk("two"));
  fs::create_directory(daemon_.disk("two"));
  restart_with(disks);
  EXPECT_EQ(status_of("two").at("state"), "gone");
}

ON_EACH_DISK(OneDisk);

TEST_P(OneDisk, ThatIsNotMountedGetsNoFilesAndBringsNoEvictedStateBack) {
  daemon_.start();
  put_all();
  daemon_.stop();
  fs::rename(daemon_.disk(GetParam()), daemon_.disk("away"));
  daemon_.start();
  EXPECT_EQ(status_of(GetParam()).at("state"), "gone");
  order(daemon_, "evict --writer writer");
  ASSERT_EQ(count_hits(), 0);
  EXPECT_TRUE(takes_a_put(1));
  restart_with(kThreeDisks);
  EXPECT_TRUE(fs::is_empty(daemon_.disk(GetParam())));
  daemon_.kill();
  fs::rename(daemon_.disk("away"), daemon_.disk(GetParam()));
  for (const std::string& disk : kThreeDisks) {
    fs::remove_all(daemon_.disk(disk) + "/index");
  }
  daemon_.start();
  EXPECT_EQ(status_of(GetParam()).at("state"), "serving");
  EXPECT_EQ(count_hits(), 0);
  EXPECT_TRUE(restores(client_, dense(), make_prompt(200, 1), 200));
}

TEST_P(OneDisk, IsDrainedAndReplacedWithoutLoss) {
  daemon_.start();
  put_all();
  order(daemon_, "pin " + id_of(client_, dense(), prompt_of(0)));
  order(daemon_, "drain --disk " + daemon_.disk(GetParam()));
  ASSERT_TRUE(eventually(
      [&] { return files_on(GetParam()) == 0 && status_of(GetParam()).at("has_index") == false; }));
  order(daemon_, "flush");
  EXPECT_TRUE(takes_a_put(1));
  EXPECT_EQ(count_hits(), kPrompts);
  daemon_.stop();
  fs::remove_all(daemon_.disk(GetParam()));
  daemon_.start();
  EXPECT_EQ(status_of(GetParam()).at("state"), "serving");
  EXPECT_EQ(count_hits(), kPrompts);
  EXPECT_GT(daemon_.stat("pinned_bytes"), 0);
}

TEST_P(OneDisk, ThatIsLeftOutCostsOnlyItsOwnBlocks) {
  daemon_.start();
  put_all();
  order(daemon_, "flush");
  restart_with(other_disks());
  EXPECT_EQ(count_hits(), kPrompts - files_on(GetParam()));
  put_all();
  EXPECT_EQ(count_hits(), kPrompts);
}

TEST_P(OneDisk, ThatGoesCostsOnlyItsOwnBlocksAndBringsNoClearedStateBack) {
  daemon_.start();
  must(put_state(client_, hybrid(), make_prompt(100), {.sync = true}));
  order(daemon_, "clear --all");
  put_all();
  order(daemon_, "flush");
  ASSERT_TRUE(eventually([&] { return files_on("one") + files_on("two") + files_on("three") == kPrompts; }));
  const size_t left = kPrompts - files_on(GetParam());
  fs::remove_all(daemon_.disk(GetParam()));
  EXPECT_TRUE(becomes(GetParam(), "gone"));
  EXPECT_EQ(count_hits(), left);
  EXPECT_TRUE(takes_a_put(1)) << daemon_.process().errors();
  restart_with(kThreeDisks);
  EXPECT_EQ(count_hits(), left);
  EXPECT_TRUE(restores(client_, dense(), make_prompt(200, 1), 200));
  EXPECT_EQ(must(client_.probe(hybrid(), make_prompt(100))).matched_tokens, 0);
}

}  // namespace
}  // namespace statecache::test
