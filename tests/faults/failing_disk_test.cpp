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
  bool has_everything = false;
};

void PrintTo(const Scenario& scenario, std::ostream* stream) {
  *stream << scenario.name;
}

// One run of a scenario, in which one call fails.
class FailingRun {
 public:
  explicit FailingRun(const Scenario& scenario)
      : scenario_(scenario),
        daemon_(scenario.has_everything ? Fleet::options("1G", "64M") : DaemonOptions{.started = false}),
        fleet_(scenario.has_everything ? std::make_unique<Fleet>(daemon_) : nullptr),
        client_(fleet_ == nullptr ? daemon_.client() : fleet_->client(daemon_.socket())) {
    if (scenario.start != Start::Empty) {
      prepare();
    }
  }

  // Returns whether the workload got as far as that call.
  bool fail_call(uint64_t number) {
    const FaultyDisk disk(daemon_);
    disk->stays_full = scenario_.stays_full;
    disk->fail_at = number;
    if (!daemon_.try_start()) {
      EXPECT_EQ(daemon_.process().wait().status, 3) << daemon_.process().errors();
      excuse_a_lost_disk();
    } else {
      // After a recovery, the workload is only there to show that the daemon works.
      if (scenario_.start == Start::Empty) {
        work();
      }
      excuse_a_lost_disk();
      EXPECT_TRUE(has_all_owed() || !scenario_.stays_full || disk->failed_on_block)
          << "a full disk stops reads: " << daemon_.process().errors();
      disk->fail_at = 0;
      owed_.push_back(make_prompt(30, 9));
      EXPECT_TRUE(eventually([&] {
        return put_state(client_, manifest_, owed_.back(), {.sync = true}).has_value();
      })) << "writes don't resume: "
          << daemon_.process().errors();
      daemon_.kill();
    }
    const std::string log = daemon_.process().errors();
    disk->fail_at = 0;
    daemon_.start();
    EXPECT_TRUE(has_all_owed() || disk->failed_on_block) << "a put that was owed is lost\n"
                                                         << log << daemon_.process().errors();
    EXPECT_TRUE(!has_cleared_ || must(client_.probe(dense(), make_prompt(20))).matched_tokens == 0)
        << "cleared state came back";
    return disk->failed;
  }

 private:
  // A store with a synced put, an unsynced one, a pin, a clear, and the files of a put that never ended.
  void prepare() {
    const DaemonOptions options = daemon_.options();
    daemon_.options().arguments.insert(daemon_.options().arguments.end(), {"--sync-interval", "1h"});
    daemon_.start();
    must(put_state(client_, dense(), make_prompt(20)));
    order(daemon_, "clear --all");
    has_cleared_ = true;
    owed_ = {make_prompt(20, 1), branch(make_prompt(20, 1), 10, 40)};
    must(put_state(client_, manifest_, owed_[0]));
    order(daemon_, "pin " + id_of(client_, manifest_, owed_[0]));
    must(put_state(client_, manifest_, owed_[1]));
    daemon_.kill();
    daemon_.options() = options;
    const std::string first_disk = fleet_ == nullptr ? daemon_.data_dir() : daemon_.disk(kThreeDisks[0]);
    write_file(first_disk + "/blocks/00/0000000000000001", "the start of a put");
    if (scenario_.start == Start::WithoutIndex) {
      fs::remove_all(first_disk + "/index");
    }
  }

  void work() {
    const auto ask = [&](const std::string& line) { return is_ok(daemon_.admin(line)); };
    for (const Prompt& prompt : {make_prompt(20, 3), branch(make_prompt(20, 3), 10, 30, 4)}) {
      if (put_state(client_, manifest_, prompt, {.sync = !owed_.empty()})) {
        owed_.push_back(prompt);
      }
    }
    ask("pin " + id_of(client_, manifest_, make_prompt(20, 3)));
    (void)put_state(client_, dense(), make_prompt(20));
    if (fleet_ != nullptr) {
      fetch_from_the_fleet();
    }
    has_cleared_ = ask("clear --manifest " + to_hex(dense().id()));
    ask("flush");
  }

  // One prompt comes from the peer, and one from the bucket. A pin moves each to a disk.
  void fetch_from_the_fleet() {
    const Client peer = fleet_->client(fleet_->peer().socket());
    must(put_state(peer, manifest_, make_prompt(20, 5)));
    fleet_->settle_peer();
    order(fleet_->peer(), "clear --all --local");
    must(put_state(peer, manifest_, make_prompt(20, 6)));
    fleet_->settle_peer();
    for (const Prompt& prompt : {make_prompt(20, 5), make_prompt(20, 6)}) {
      const auto match = read_checked(client_, manifest_, prompt);
      if (match && match->tokens == prompt.length() &&
          is_ok(daemon_.admin("pin " + to_hex(match->prefix_id)))) {
        owed_.push_back(prompt);
      }
    }
  }

  // A disk whose label can't be read counts as gone. What is left of the earlier puts must still be right.
  void excuse_a_lost_disk() {
    if (contains(daemon_.process().errors(), "going on without")) {
      for (const Prompt& prompt : std::exchange(owed_, {})) {
        (void)read_checked(client_, manifest_, prompt);
      }
    }
  }

  bool has_all_owed() const {
    const LocalLookups local(daemon_);
    return std::ranges::count_if(owed_, [&](const Prompt& prompt) {
             const auto match = read_checked(client_, manifest_, prompt);
             return !match || match->tokens != prompt.length();
           }) == 0;
  }

  const Scenario scenario_;
  const Manifest manifest_ = packed_hybrid();
  Daemon daemon_;
  const std::unique_ptr<Fleet> fleet_;
  const Client client_;
  std::vector<Prompt> owed_;
  bool has_cleared_ = false;
};

using FailingCall = ::testing::TestWithParam<Scenario>;

TEST_P(FailingCall, CostsAtMostHits) {
  const uint64_t short_stride = GetParam().has_everything ? 101 : 17;
  const uint64_t stride = is_long_run() ? 1 : short_stride;
  int failures = 0;
  for (uint64_t number = 1 + fault_seed() % stride; !HasFailure(); number += stride, ++failures) {
    SCOPED_TRACE(fmt::format("call {}", number));
    if (!FailingRun(GetParam()).fail_call(number)) {
      break;
    }
  }
  fmt::print("{} calls failed, each in a run of its own\n", failures);
  EXPECT_GT(failures, 0);
}

std::vector<Scenario> scenarios() {
  std::vector<Scenario> all;
  for (const bool has_everything : {false, true}) {
    for (const auto& [name, start] :
         {std::pair("Work", Start::Empty), std::pair("Recovery", Start::AfterKill),
          std::pair("Rebuild", Start::WithoutIndex)}) {
      for (const bool stays_full : {false, true}) {
        all.push_back({fmt::format("{}{}{}", name, stays_full ? "Full" : "Once",
                                   has_everything ? "WithEverything" : ""),
                       start, stays_full, has_everything});
      }
    }
  }
  return all;
}

INSTANTIATE_TEST_SUITE_P(, FailingCall, ::testing::ValuesIn(scenarios()),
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
