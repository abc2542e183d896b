// I/O calls that fail, and a real file system that fills up.
#include "faults/ledger.h"
#include "faults/small_disk.h"

namespace statecache::test {
namespace {

namespace fs = std::filesystem;

enum class Start { Empty, AfterKill, WithoutIndex };

struct Scenario {
  std::string name;
  Start start = Start::Empty;
  bool stays_full = false;
};

void PrintTo(const Scenario& scenario, std::ostream* stream) {
  *stream << scenario.name;
}

class FailingCall : public ::testing::TestWithParam<Scenario> {
 protected:
  // A store with a synced put, an unsynced one, a pin, a clear, and the files of a put that never ended.
  void prepare() {
    Daemon earlier({.arguments = {"--sync-interval", "1h"}});
    const Client client = earlier.client();
    must(put_state(client, dense(), make_prompt(20)));
    order(earlier, "clear --all");
    must(put_state(client, hybrid(), earlier_[0]));
    order(earlier, "pin " + id_of(client, hybrid(), earlier_[0]));
    must(put_state(client, hybrid(), earlier_[1]));
    earlier.kill();
    write_file(earlier.data_dir() + "/blocks/00/0000000000000001", "the start of a put");
    if (GetParam().start == Start::WithoutIndex) {
      fs::remove_all(earlier.data_dir() + "/index");
    }
    fs::copy(earlier.data_dir(), prepared_.path(), fs::copy_options::recursive);
  }

  // Returns whether the workload got as far as that call.
  bool fail_call(uint64_t number) {
    Daemon daemon({.started = false});
    const FaultyDisk disk(daemon);
    std::vector<Prompt> owed;
    if (GetParam().start != Start::Empty) {
      fs::copy(prepared_.path(), daemon.data_dir(), fs::copy_options::recursive);
      owed = earlier_;
    }
    disk->stays_full = GetParam().stays_full;
    disk->fail_at = number;
    const Client client = daemon.client();
    bool cleared = GetParam().start != Start::Empty;
    if (!daemon.try_start()) {
      EXPECT_EQ(daemon.process().wait().status, 3) << daemon.process().errors();
    } else {
      // After a recovery, the workload is only there to show that the daemon works.
      cleared = GetParam().start == Start::Empty ? work(daemon, owed) : cleared;
      for (const Prompt& prompt : owed) {
        const auto match = read_checked(client, hybrid(), prompt);
        EXPECT_TRUE(!GetParam().stays_full || disk->failed_on_block ||
                    (match && match->tokens == prompt.length()))
            << "a full disk stops reads: " << daemon.process().errors();
      }
      disk->fail_at = 0;
      owed.push_back(make_prompt(30, 9));
      EXPECT_TRUE(eventually([&] {
        return put_state(client, hybrid(), owed.back(), {.sync = true}).has_value();
      })) << "writes don't resume: "
          << daemon.process().errors();
      daemon.kill();
    }
    const std::string log = daemon.process().errors();
    disk->fail_at = 0;
    daemon.start();
    for (const Prompt& prompt : owed) {
      const auto match = read_checked(client, hybrid(), prompt);
      EXPECT_TRUE(disk->failed_on_block || (match && match->tokens == prompt.length()))
          << "a put that was owed is lost\n"
          << log << daemon.process().errors();
    }
    EXPECT_TRUE(!cleared || must(client.probe(dense(), make_prompt(20))).matched_tokens == 0)
        << "cleared state came back";
    return disk->failed;
  }

 private:
  // Returns whether its clear was answered.
  static bool work(const Daemon& daemon, std::vector<Prompt>& owed) {
    const Client client = daemon.client();
    const auto ask = [&](const std::string& line) { return is_ok(daemon.admin(line)); };
    for (const Prompt& prompt : {make_prompt(20, 3), branch(make_prompt(20, 3), 10, 30, 4)}) {
      if (put_state(client, hybrid(), prompt, {.sync = !owed.empty()})) {
        owed.push_back(prompt);
      }
    }
    ask("pin " + id_of(client, hybrid(), make_prompt(20, 3)));
    (void)put_state(client, dense(), make_prompt(20));
    const bool cleared = ask("clear --manifest " + to_hex(dense().id()));
    ask("flush");
    return cleared;
  }

  const std::vector<Prompt> earlier_ = {make_prompt(20, 1), branch(make_prompt(20, 1), 10, 40)};
  TempDir prepared_;
};

TEST_P(FailingCall, CostsAtMostHits) {
  if (GetParam().start != Start::Empty) {
    prepare();
  }
  const uint64_t stride = is_long_run() ? 1 : 17;
  int failures = 0;
  for (uint64_t number = 1 + fault_seed() % stride; !HasFailure(); number += stride, ++failures) {
    SCOPED_TRACE(fmt::format("call {}", number));
    if (!fail_call(number)) {
      break;
    }
  }
  fmt::print("{} calls failed, each in a run of its own\n", failures);
  EXPECT_GT(failures, 0);
}

INSTANTIATE_TEST_SUITE_P(, FailingCall,
                         ::testing::Values(Scenario{"WorkOnce", Start::Empty, false},
                                           Scenario{"WorkFull", Start::Empty, true},
                                           Scenario{"RecoveryOnce", Start::AfterKill, false},
                                           Scenario{"RecoveryFull", Start::AfterKill, true},
                                           Scenario{"RebuildOnce", Start::WithoutIndex, false},
                                           Scenario{"RebuildFull", Start::WithoutIndex, true}),
                         [](const auto& test) { return test.param.name; });

class SmallDisk : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (!disk_.is_mounted()) {
      GTEST_SKIP() << "mounting a tmpfs needs root";
    }
    daemon_.start();
    must(put_state(client_, hybrid(), kept_));
    order(daemon_, "pin " + id_of(client_, hybrid(), kept_));
  }

  void expect_writes_to_resume() {
    disk_.free();
    EXPECT_TRUE(eventually([&] {
      return put_state(client_, hybrid(), make_prompt(100, 2), {.sync = true}).has_value();
    })) << daemon_.process().errors();
    daemon_.kill();
    daemon_.start();
    EXPECT_TRUE(restores(client_, hybrid(), make_prompt(100, 2), 100));
    EXPECT_TRUE(restores(client_, hybrid(), kept_, 100));
  }

  Daemon daemon_{{.arguments = {"--capacity", "1G", "--min-free", GetParam()}, .started = false}};
  const SmallFileSystem disk_{daemon_.data_dir(), "12m"};
  const Client client_ = daemon_.client();
  const Prompt kept_ = make_prompt(100);
};

TEST_P(SmallDisk, FillsThroughOurOwnWrites) {
  int stored = 0;
  for (uint32_t seed = 10; seed < 210; ++seed) {
    stored += put_state(client_, hybrid(), make_prompt(600, seed)) ? 1 : 0;
    (void)read_checked(client_, hybrid(), make_prompt(600, seed));
  }
  // Without a floor the index itself finds no room.
  EXPECT_GE(stored, GetParam() == "auto" ? 200 : 20);
  EXPECT_TRUE(restores(client_, hybrid(), kept_, 100));
  order(daemon_, "set capacity 4M");
  expect_writes_to_resume();
}

TEST_P(SmallDisk, FillsThroughSomeoneElsesWrites) {
  const Tensors state = make_state(dense(), make_prompt(100));
  std::vector<TensorOffer> offers;
  for (const Tensor& tensor : state) {
    offers.push_back({tensor.name});
  }
  Put in_flight = must(client_.begin_put(dense(), make_prompt(100), offers));
  disk_.fill();
  must(in_flight.write(sources_of(state)));
  EXPECT_TRUE(fails(in_flight.commit(), ErrorCode::NoSpace));
  // Recency is written until the index meets the full disk too.
  EXPECT_TRUE(eventually([&] {
    EXPECT_TRUE(restores(client_, hybrid(), kept_, 100));
    disk_.fill();
    return !is_ok(daemon_.admin("flush"));
  }));
  EXPECT_FALSE(put_state(client_, hybrid(), make_prompt(1000, 2)));
  EXPECT_TRUE(restores(client_, hybrid(), kept_, 100));
  expect_writes_to_resume();
}

TEST_P(SmallDisk, CountsAPutInFlightOnce) {
  must(put_state(client_, dense(), make_prompt(3000, 3)));
  const uint64_t before = disk_usage(daemon_.data_dir());
  const Put in_flight = written_put(client_, dense(), make_prompt(4096, 4));
  ASSERT_TRUE(eventually([&] { return disk_usage(daemon_.data_dir()) >= before + 4096 * kDenseTokenBytes; }));
  must(put_state(client_, dense(), make_prompt(1, 5)));
  EXPECT_EQ(daemon_.stat("evicted_files"), 0);
}

TEST_P(SmallDisk, IsFullAtAStart) {
  daemon_.kill();
  disk_.fill();
  daemon_.start();
  EXPECT_TRUE(restores(client_, hybrid(), kept_, 100));
  EXPECT_FALSE(put_state(client_, hybrid(), make_prompt(1000, 2)));
  expect_writes_to_resume();
}

TEST_P(SmallDisk, CanBeClearedWhenItIsFull) {
  must(put_state(client_, dense(), make_prompt(2000)));
  disk_.fill();
  order(daemon_, "clear --manifest " + to_hex(dense().id()));
  expect_writes_to_resume();
  EXPECT_EQ(must(client_.probe(dense(), make_prompt(2000))).matched_tokens, 0);
}

TEST_P(SmallDisk, FillsAndEmptiesUnderLoad) {
  Ledger ledger(daemon_, fault_seed(), true);
  ledger.run_during([&] {
    for (int cycle = 0; cycle < (is_long_run() ? 25 : 3); ++cycle) {
      disk_.fill();
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      disk_.free();
      const uint64_t puts = daemon_.stat("puts");
      EXPECT_TRUE(eventually([&] { return daemon_.stat("puts") > puts + 10; }));
    }
  });
  ledger.audit({});
  expect_writes_to_resume();
}

INSTANTIATE_TEST_SUITE_P(MinFree, SmallDisk, ::testing::Values("auto", "0"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace statecache::test
