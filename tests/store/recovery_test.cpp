// Lost indexes, damaged blocks, fsck and snapshots, through the real daemon.
#include <linux/capability.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <future>
#include <thread>

#include "store/support.h"

namespace statecache::test {
namespace {

namespace fs = std::filesystem;

TEST(LostIndex, IsRebuiltWithPinsAndWithoutWhatWasCleared) {
  Daemon daemon;
  const Client client = daemon.client();
  must(put_state(client, hybrid(), make_prompt(50)));
  must(put_state(client, dense(), make_prompt(50)));
  order(daemon, "pin " + id_of(client, hybrid(), make_prompt(50)));
  // The lease keeps the cleared files on the disk for the rebuild to find.
  const Hit hit = must(client.lookup(dense(), make_prompt(50)));
  order(daemon, "clear --manifest " + to_hex(dense().id()));
  must(put_state(client, dense(), make_prompt(20, 2)));
  daemon.kill();
  fs::remove_all(daemon.data_dir() + "/index");
  daemon.start();
  EXPECT_TRUE(contains(daemon.process().errors(), "rebuilding the index"));
  EXPECT_EQ(daemon.stat("index_rebuilds"), 1);
  EXPECT_EQ(daemon.stat("pins"), 1);
  EXPECT_TRUE(restores(client, hybrid(), make_prompt(50), 50));
  EXPECT_TRUE(restores(client, dense(), make_prompt(20, 2), 20));
  EXPECT_EQ(must(client.probe(dense(), make_prompt(50))).matched_tokens, 0);
}

TEST(LostIndex, IsNoticedWhereRocksDbOnlyForgetsATable) {
  for (uint64_t cut_bytes = 1; cut_bytes < 200; cut_bytes += 33) {
    Daemon daemon;
    must(put_state(daemon.client(), dense(), make_prompt(20, 1)));
    daemon.stop();
    daemon.start();  // which turns the index's log into a table
    must(put_state(daemon.client(), dense(), make_prompt(20, 2)));
    daemon.stop();
    for (const std::string& path : files_under(daemon.data_dir() + "/index")) {
      if (contains(path, "/MANIFEST-")) {
        fs::resize_file(path, fs::file_size(path) - std::min(cut_bytes, fs::file_size(path)));
      }
    }
    daemon.start();
    EXPECT_TRUE(restores(daemon.client(), dense(), make_prompt(20, 1), 20)) << cut_bytes;
  }
}

TEST(LostIndex, KeepsAPinOnPutsThatRaced) {
  Daemon daemon;
  const Client client = daemon.client();
  Put loser = written_put(client, dense(), make_prompt(16));
  must(put_state(client, dense(), make_prompt(8)));
  must(loser.commit());
  order(daemon, "pin " + id_of(client, dense(), make_prompt(16)));
  daemon.stop();
  fs::remove_all(daemon.data_dir() + "/index");
  daemon.start();
  EXPECT_TRUE(contains(order(daemon, "list --pinned"), R"("tokens":16,"expires")"));
}

// The put that began first owns the common rows afterwards, although it had lost the race for them.
TEST(LostIndex, KeepsTheWindowRowsThatABranchSharesWithAPutThatRaced) {
  const Prompt winner = make_prompt(23);
  // With two losers, the winner's last window file comes to lie across three extents.
  const std::vector<Prompt> losers = {branch(winner, 19, 60, 2), branch(winner, 21, 60, 3)};
  const std::vector<Prompt> branches = {branch(winner, 18, 19, 4), branch(winner, 20, 22, 5)};
  Daemon daemon;
  const Client client = daemon.client();
  std::vector<Put> open;
  open.reserve(losers.size());
  for (const Prompt& loser : losers) {
    open.push_back(written_put(client, hybrid(), loser));
  }
  must(put_state(client, hybrid(), winner));
  for (Put& put : open) {
    must(put.commit());
  }
  for (const Prompt& prompt : branches) {
    must(put_state(client, hybrid(), prompt));
  }
  std::set<std::vector<std::string>> listings;
  for (int rebuild = 0; rebuild < 2; ++rebuild) {
    daemon.stop();
    fs::remove_all(daemon.data_dir() + "/index");
    daemon.start();
    for (const Prompt& prompt : {winner, losers[0], losers[1], branches[0], branches[1]}) {
      EXPECT_TRUE(restores(client, hybrid(), prompt, prompt.length()));
    }
    listings.insert(files_by_age(daemon));
  }
  EXPECT_EQ(listings.size(), 1) << "a copy took the place of a stored file";
  order(daemon, "verify");
  EXPECT_EQ(daemon.stat("damaged_files"), 0);
}

// A node's key covers only its first token, so another prompt's node can take a lost one's place.
TEST(LostNode, LendsItsDescendantsToNoPromptThatSharesOnlyItsStart) {
  for (const Manifest& manifest : {dense(), hybrid()}) {
    Daemon daemon(file_per_block());
    const Client client = daemon.client();
    const Prompt original = make_prompt(48);
    const Prompt fork = branch(original, 8, 40);
    must(put_state(client, manifest, original));
    must(put_state(client, manifest, fork));
    fs::remove(files_by_age(daemon).front());
    order(daemon, "verify");

    // They differ from the two in their second token alone.
    Prompt twin = original;
    Prompt twin_fork = fork;
    twin.tokens[0][1] = twin_fork.tokens[0][1] = original.tokens[0][1] + 1;
    must(put_state(client, manifest, branch(twin, 16, 16)));
    for (int start = 0; start < 3; ++start) {
      EXPECT_TRUE(restores(client, manifest, twin, 16));
      EXPECT_EQ(must(client.probe(manifest, twin)).matched_tokens, 16);
      EXPECT_EQ(must(client.probe(manifest, twin_fork)).matched_tokens, 8);
      EXPECT_EQ(must(client.probe(manifest, original)).matched_tokens, 1);
      daemon.stop();
      if (start == 1) {
        fs::remove_all(daemon.data_dir() + "/index");
      }
      daemon.start();
    }
    for (const Prompt& prompt : {twin, original, twin_fork, fork}) {
      must(put_state(client, manifest, prompt));
    }
    for (const Prompt& prompt : {twin, original, twin_fork, fork}) {
      EXPECT_TRUE(restores(client, manifest, prompt, prompt.length()));
    }
  }
}

void forbid_and_allow_block_files() {
  Daemon daemon;
  const Client client = daemon.client();
  const Prompt prompt = make_prompt(40);
  must(put_state(client, dense(), prompt));
  const std::vector<std::string> files = daemon.block_files();
  const auto set_mode = [&](fs::perms mode) {
    for (const std::string& path : files) {
      fs::permissions(path, mode);
    }
  };

  set_mode(fs::perms::none);
  const auto read = read_like(must(client.lookup(dense(), prompt)), make_state(dense(), prompt));
  ASSERT_FALSE(read);
  EXPECT_TRUE(contains(read.error().message, "Permission denied")) << read.error().message;
  EXPECT_TRUE(contains(daemon.admin("verify"), "Permission denied"));
  EXPECT_EQ(daemon.stat("damaged_files"), 0);
  EXPECT_GT(daemon.stat("disk_errors"), 0);
  daemon.stop();
  fs::remove_all(daemon.data_dir() + "/index");
  ASSERT_FALSE(daemon.try_start());
  EXPECT_TRUE(contains(daemon.process().errors(), "Permission denied"));

  set_mode(fs::perms::owner_read);
  daemon.start();
  EXPECT_TRUE(restores(daemon.client(), dense(), prompt, 40));
}

TEST(ForbiddenBlockFiles, AreKeptUntilTheyCanBeReadAgain) {
  // Modes don't stop root. So the daemon starts from a thread that can't pass on that privilege.
  std::async(std::launch::async, [] {
    if (::geteuid() == 0 && (::prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE) != 0 ||
                             ::prctl(PR_CAPBSET_DROP, CAP_DAC_READ_SEARCH) != 0)) {
      GTEST_SKIP() << "root can't give up reading every file";
    }
    forbid_and_allow_block_files();
  }).get();
}

TEST(UnreadableIndex, BetweenBeginAndCommitLosesNothing) {
  Daemon daemon;
  const Client client = daemon.client();
  must(put_state(client, hybrid(), make_prompt(40)));
  daemon.stop();
  daemon.start();  // which turns the index's log into a table
  Put put = written_put(client, hybrid(), make_prompt(20));
  size_t tables = 0;
  for (const std::string& path : files_under(daemon.data_dir() + "/index")) {
    if (path.ends_with(".sst")) {
      fs::resize_file(path, 0);
      ++tables;
    }
  }
  ASSERT_GT(tables, 0);
  must(put.commit());
  for (int start = 0; start < 2; ++start) {
    EXPECT_TRUE(restores(client, hybrid(), make_prompt(20), 20));
    EXPECT_TRUE(restores(client, hybrid(), make_prompt(40), 40));
    EXPECT_EQ(daemon.stop().status, 0);
    daemon.start();
  }
}

TEST(DeletedDirectories, AreCreatedAgain) {
  const Daemon daemon;
  must(put_state(daemon.client(), dense(), make_prompt(20)));
  daemon.admin("flush");
  fs::remove_all(daemon.data_dir() + "/blocks");
  fs::remove_all(daemon.data_dir() + "/manifests");
  EXPECT_TRUE(eventually(
      [&] { return put_state(daemon.client(), hybrid(), make_prompt(20), {.sync = true}).has_value(); }));
  EXPECT_TRUE(restores(daemon.client(), hybrid(), make_prompt(20), 20));
}

TEST(OlderIndex, IsKnownForWhatItIs) {
  Daemon daemon;
  must(put_state(daemon.client(), dense(), make_prompt(20)));
  daemon.stop();
  fs::copy(daemon.data_dir() + "/index", daemon.dir().path("older"));
  daemon.start();
  must(put_state(daemon.client(), dense(), make_prompt(50)));
  daemon.stop();
  fs::remove_all(daemon.data_dir() + "/index");
  fs::rename(daemon.dir().path("older"), daemon.data_dir() + "/index");
  daemon.start();
  EXPECT_TRUE(restores(daemon.client(), dense(), make_prompt(50), 50));
}

TEST(LargeStore, ServesWhileItLoadsAndReconciles) {
  Daemon daemon(file_per_block());
  const Manifest tiny =
      manifest_of(R"({"name": "rows", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens"]})",
                  R"("block_tokens": 1,)");
  for (uint32_t seed = 1; seed <= 6; ++seed) {
    must(put_state(daemon.client(), tiny, make_prompt(1000, seed)));
  }
  daemon.stop();
  const std::vector<std::string> files = files_by_age(daemon);
  fs::remove(files[500]);
  const std::string stray = daemon.data_dir() + "/blocks/00/0000000000000001";
  write_file(stray, "the start of a put");
  daemon.start();
  EXPECT_TRUE(restores(daemon.client(), tiny, make_prompt(1000, 6), 1000));
  must(put_state(daemon.client(), tiny, make_prompt(10, 7)));
  order(daemon, "list --pinned");  // it waits for the load
  EXPECT_EQ(daemon.stat("blocks"), 6009);
  EXPECT_TRUE(restores(daemon.client(), tiny, make_prompt(1000, 1), 500));
  EXPECT_TRUE(eventually([&] { return !fs::exists(stray); }));
}

TEST(DamagedBlock, LeavesItsDescendantsForAPutThatFillsTheGap) {
  Daemon daemon(file_per_block());
  const Client client = daemon.client();
  must(put_state(client, dense(), make_prompt(80)));
  flip_bit(files_by_age(daemon)[1], 100);
  EXPECT_TRUE(
      fails(read_like(must(client.lookup(dense(), make_prompt(80))), make_state(dense(), make_prompt(80))),
            ErrorCode::Damaged));
  EXPECT_EQ(daemon.stat("damaged_files"), 1);
  EXPECT_TRUE(contains(daemon.process().errors(), "dropped a damaged rows file"));
  daemon.kill();
  daemon.start();
  EXPECT_EQ(must(client.probe(dense(), make_prompt(80))).reason, StopReason::Damaged);
  EXPECT_TRUE(restores(client, dense(), make_prompt(80), 16));
  EXPECT_EQ(must(put_state(client, dense(), make_prompt(32))).sent_bytes, 16 * kDenseTokenBytes);
  EXPECT_TRUE(restores(client, dense(), make_prompt(80), 80));
}

TEST(DamagedBlock, HasItsDescendantsEvictedFirst) {
  const Daemon daemon({.arguments = {"--capacity", "2M"}});
  const Client client = daemon.client();
  must(put_state(client, dense(), make_prompt(160, 1)));
  must(put_state(client, dense(), make_prompt(800, 2)));
  flip_bit(files_by_age(daemon)[10], 100);
  EXPECT_TRUE(contains(order(daemon, "verify"), R"("damaged_files":1)"));
  for (uint32_t seed = 3; daemon.stat("evicted_files") < 30; ++seed) {
    must(put_state(client, dense(), make_prompt(64, seed)));
  }
  EXPECT_TRUE(restores(client, dense(), make_prompt(160, 1), 160));
}

TEST(Scrubber, FindsRotBeforeAReaderDoes) {
  const Daemon daemon(file_per_block());
  must(put_state(daemon.client(), dense(), make_prompt(80)));
  flip_bit(files_by_age(daemon)[3], 100);
  order(daemon, "set scrub_interval 100ms");
  EXPECT_TRUE(eventually([&] { return daemon.stat("damaged_files") == 1; }));
  EXPECT_TRUE(restores(daemon.client(), dense(), make_prompt(80), 48));
}

TEST(NewerStore, IsRefusedAndLeftUntouched) {
  Daemon daemon;
  must(put_state(daemon.client(), dense(), make_prompt(20)));
  daemon.stop();
  write_file(daemon.data_dir() + "/FORMAT", "statecache store 3\n");
  const auto before = content_of(daemon.data_dir());
  EXPECT_FALSE(daemon.try_start());
  EXPECT_TRUE(contains(daemon.process().errors(), "format version 3"));
  EXPECT_EQ(fsck(daemon.data_dir(), "repair").status, 3);
  EXPECT_EQ(content_of(daemon.data_dir()), before);
}

TEST(Fsck, ChecksWithoutAChangeAndRepairs) {
  Daemon daemon(file_per_block());
  must(put_state(daemon.client(), dense(), make_prompt(80)));
  EXPECT_TRUE(contains(fsck(daemon.data_dir(), "check").err, "in use"));
  daemon.stop();
  EXPECT_EQ(fsck(daemon.data_dir(), "check").status, 0);
  EXPECT_EQ(fsck(daemon.dir().path("nothing"), "repair").status, 2);
  EXPECT_FALSE(fs::exists(daemon.dir().path("nothing")));

  const std::vector<std::string> files = files_by_age(daemon);
  const std::function<void()> faults[] = {
      [&] { flip_bit(files[4], 7); },
      [&] { fs::remove(files[3]); },
      [&] { write_file(daemon.data_dir() + "/index/CURRENT", "nonsense"); },
      [&] { fs::remove_all(daemon.data_dir() + "/index"); },
      [&] { write_file(daemon.data_dir() + "/pins", "nonsense"); },
      [&] { fs::remove(daemon.data_dir() + "/FORMAT"); },
  };
  for (const auto& fault : faults) {
    SCOPED_TRACE(&fault - faults);
    fault();
    const auto before = content_of(daemon.data_dir());
    EXPECT_EQ(fsck(daemon.data_dir(), "check").status, 1);
    EXPECT_EQ(content_of(daemon.data_dir()), before);
    EXPECT_TRUE(contains(fsck(daemon.data_dir(), "repair").out, "repaired 1 fault"));
    EXPECT_EQ(fsck(daemon.data_dir(), "check").status, 0);
  }
  daemon.start();
  EXPECT_TRUE(restores(daemon.client(), dense(), make_prompt(80), 48));
}

TEST(Fsck, RepairsAsTheStoresOwner) {
  if (::geteuid() != 0) {
    GTEST_SKIP() << "only root can repair another user's store";
  }
  constexpr uid_t kOwner = 54321;
  Daemon daemon;
  must(put_state(daemon.client(), dense(), make_prompt(20)));
  daemon.stop();
  ASSERT_EQ(run_program({"chown", "-R", fmt::format("{0}:{0}", kOwner), daemon.dir().path()}).status, 0);
  const ProcessResult repaired =
      run_program({program_path("statecached"), "--fsck", "repair", "--data-dir", daemon.data_dir()},
                  {.environment = {"ASAN_OPTIONS=detect_leaks=0"}});  // it can't trace itself after setuid
  EXPECT_EQ(repaired.status, 0) << repaired.err;
  for (const std::string& path : files_under(daemon.data_dir())) {
    struct stat status {};
    ASSERT_EQ(::stat(path.c_str(), &status), 0);
    EXPECT_EQ(status.st_uid, kOwner) << path;
  }
}

TEST(Snapshot, TakenUnderLoadOpensAsItIs) {
  // The writer fills the store, and only LRU is sure to keep the latest puts.
  Daemon source({.arguments = {"--capacity", "8M", "--eviction", "lru"}});
  const Client client = source.client();
  must(put_state(client, hybrid(), make_prompt(50)));
  order(source, "pin " + id_of(client, hybrid(), make_prompt(50)));
  std::atomic<uint32_t> last_seed = 1;
  std::jthread writer([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      last_seed += put_state(client, hybrid(), make_prompt(70, last_seed + 1)) ? 1 : 0;
    }
  });
  ASSERT_TRUE(eventually([&] { return last_seed > 10; }));
  Daemon copy;
  copy.stop();
  EXPECT_TRUE(contains(source.admin("snapshot " + copy.data_dir()), "isn't an empty directory"));
  EXPECT_TRUE(contains(source.admin("snapshot " + source.data_dir() + "/copy"), "within the store"));
  fs::remove_all(copy.data_dir());
  const uint32_t before = last_seed;
  order(source, "snapshot " + copy.data_dir());
  writer = {};
  source.kill();
  fs::remove_all(source.data_dir());

  EXPECT_EQ(fsck(copy.data_dir(), "check").status, 0);
  copy.start();
  EXPECT_EQ(copy.stat("index_rebuilds"), 0);
  EXPECT_EQ(copy.stat("pins"), 1);
  EXPECT_TRUE(restores(copy.client(), hybrid(), make_prompt(50), 50));
  EXPECT_TRUE(restores(copy.client(), hybrid(), make_prompt(70, before), 70));
  for (uint32_t seed = before; seed <= last_seed; ++seed) {
    if (must(copy.client().probe(hybrid(), make_prompt(70, seed))).matched_tokens > 0) {
      EXPECT_TRUE(restores(copy.client(), hybrid(), make_prompt(70, seed), 70));
    }
  }
}

}  // namespace
}  // namespace statecache::test
