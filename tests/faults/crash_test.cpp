// Kills and power loss at random moments of a concurrent workload, and of recovery from the one before.
#include "faults/ledger.h"
#include "faults/power_loss.h"

namespace statecache::test {
namespace {

namespace fs = std::filesystem;

constexpr int kCrashesPerStore = 20;

enum class Features { OneDisk, MemoryAndThreeDisks, Everything };

class Crashes : public ::testing::TestWithParam<Features> {
 protected:
  // Every other store is small, so that it evicts all the time.
  void crash_repeatedly(int crashes, bool loses_power) {
    // A slow machine does little between two crashes, so it may need more of them to meet every case.
    const auto wants_more = [&] { return crashes_ < (has_met_every_case() ? crashes : 10 * crashes); };
    for (bool evicts = false; wants_more() && !HasFailure(); evicts = !evicts) {
      DaemonOptions options{.arguments = {"--capacity", evicts ? "2M" : "1G"}, .started = false};
      if (has_memory()) {
        options = evicts ? Fleet::options("1M", "1M") : Fleet::options("1G", "256M");
      }
      options.tcp = is_fleet();
      options.arguments.insert(options.arguments.end(), {"--sync-interval", "40ms"});
      if (const std::string mutant = protocol::environment("FAULTS_DAEMON"); !mutant.empty()) {
        options.program = mutant;
      }
      Daemon daemon(options);
      crash_one_store(daemon, crashes_ + kCrashesPerStore, evicts, loses_power);
    }
    fmt::print("{} crashes, {} of them at a start; {} rebuilds; {} checks of a put that was owed\n", crashes_,
               crashes_at_start_, rebuilds_, counts_.owed_puts_checked);
    fmt::print("verified {} reads of prompts and {} of keyed blocks; the feed gave {} changes\n",
               counts_.reads, counts_.keyed_reads, counts_.feed_changes);
    if (is_fleet()) {
      fmt::print(
          "{} reads of the peer's puts, and {} through the peer, which made {} pulls and fetched {} "
          "objects\n",
          counts_.reads_of_the_peers_puts, counts_.reads_through_the_peer, peers_pulls_, peers_fetches_);
    }
    EXPECT_TRUE(has_met_every_case());
  }

 private:
  static bool has_memory() { return GetParam() != Features::OneDisk; }
  static bool is_fleet() { return GetParam() == Features::Everything; }

  bool has_met_every_case() const {
    return counts_.owed_puts_checked > 0 && counts_.reads > 0 && counts_.keyed_reads > 0 &&
           (!is_fleet() || (counts_.reads_of_the_peers_puts > 0 && counts_.reads_through_the_peer > 0 &&
                            peers_pulls_ > 0 && peers_fetches_ > 0));
  }

  void sleep_up_to(std::chrono::steady_clock::duration limit) {
    std::this_thread::sleep_for(limit * (random_() % 1000) / 1000);
  }

  void crash_one_store(Daemon& daemon, int last_crash, bool evicts, bool loses_power) {
    const auto fleet = is_fleet() ? std::make_unique<Fleet>(daemon, evicts ? "512K" : "1G") : nullptr;
    std::optional<FaultyDisk> shim;
    std::optional<SimulatedDisk> disk;
    if (loses_power) {
      shim.emplace(daemon, true);
      disk.emplace(daemon.data_dir());
    }
    Aftermath aftermath{.lost_power = loses_power, .lost_memory = loses_power && has_memory()};
    const auto note_rebuild = [&] {
      aftermath.rebuilt |= contains(daemon.process().errors(), "rebuilding the index");
    };
    const auto settle = [&] {
      ++crashes_;
      if (loses_power) {
        disk->replay(shim->take_trace());
        fs::remove_all(daemon.data_dir());
        disk->write_image(daemon.data_dir(), std::array{0.0, 0.5, 0.9, 0.98}[random_() % 4], random_);
      }
      if (aftermath.lost_memory) {
        daemon.empty_memory();
      }
      if (random_() % 12 == 0) {
        fs::remove_all(daemon.disk(has_memory() ? "one/index" : "index"));
      }
      if (loses_power) {
        disk.emplace(daemon.data_dir());
      }
    };
    const auto kill = [&] {
      EXPECT_TRUE(daemon.process().is_running()) << daemon.process().errors();
      daemon.kill();
    };

    daemon.start();
    Ledger ledger(daemon, random_(), evicts, fleet.get());
    // Uploads and pulls take longer than puts.
    const auto run = [&] { sleep_up_to(std::chrono::milliseconds(is_fleet() ? 400 : 100)); };
    while (crashes_ < last_crash && !HasFailure()) {
      SCOPED_TRACE(fmt::format("crash {} of seed {}", crashes_, fault_seed()));
      ledger.run_during([&] {
        run();
        kill();
      });
      settle();
      while (crashes_ < last_crash && random_() % 4 == 0) {
        daemon.launch();
        sleep_up_to(start_time_);
        kill();
        note_rebuild();
        ++crashes_at_start_;
        settle();
      }
      const auto started = std::chrono::steady_clock::now();
      daemon.start();
      start_time_ = std::chrono::steady_clock::now() - started;
      note_rebuild();
      ledger.audit(aftermath);
      rebuilds_ += std::exchange(aftermath.rebuilt, false) ? 1 : 0;
      EXPECT_FALSE(HasFailure()) << daemon.process().errors();
    }
    // After a crash the feed starts over, so only a run without one checks its single changes.
    ledger.run_during(run);
    ledger.audit({});
    ledger.add_counts_to(counts_);
    if (fleet != nullptr) {
      ledger.audit_peer();
      peers_pulls_ += fleet->peer().stat("peer_pulls");
      peers_fetches_ += fleet->peer().stat("s3_fetched_objects");
      const ProcessResult peer = fleet->peer().stop();
      EXPECT_EQ(peer.status, 0) << peer.err;
    }
  }

  std::mt19937_64 random_{fault_seed()};
  std::chrono::steady_clock::duration start_time_ = std::chrono::milliseconds(50);
  int crashes_ = 0;
  int crashes_at_start_ = 0;
  int rebuilds_ = 0;
  Ledger::Counts counts_;
  uint64_t peers_pulls_ = 0;
  uint64_t peers_fetches_ = 0;
};

std::string name_of(const ::testing::TestParamInfo<Features>& test) {
  return std::array{"OneDisk", "MemoryAndThreeDisks", "Everything"}.at(test.index);
}

INSTANTIATE_TEST_SUITE_P(, Crashes,
                         ::testing::Values(Features::OneDisk, Features::MemoryAndThreeDisks,
                                           Features::Everything),
                         name_of);

TEST_P(Crashes, Kills) {
  crash_repeatedly(is_long_run() ? 1000 : 40, false);
}

TEST_P(Crashes, PowerLoss) {
  crash_repeatedly(is_long_run() ? 400 : 40, true);
}

// Otherwise a call that the shim misses would go unsimulated.
TEST(SimulatedDisk, FollowsEveryChangeThatTheDaemonMakes) {
  Daemon daemon({.arguments = {"--capacity", "2M"}, .started = false});
  const FaultyDisk shim(daemon, true);
  for (int run = 0; run < 2; ++run) {
    SimulatedDisk disk(daemon.data_dir());
    daemon.start();
    Ledger(daemon, run, true).run_during([&] {
      eventually([&] { return daemon.stat("evicted_files") > 500; });
    });
    ASSERT_EQ(daemon.stop().status, 0);
    disk.replay(shim.take_trace());
    const TempDir image;
    std::mt19937_64 random;
    disk.write_image(image.path(), 1, random);
    EXPECT_TRUE(content_of(image.path()) == content_of(daemon.data_dir()));
  }
}

}  // namespace
}  // namespace statecache::test
