// A disk, a daemon or a client that stops in mid-call, and descriptors that run out.
#include <sys/resource.h>

#include <csignal>

#include "faults/ledger.h"

namespace statecache::test {
namespace {

using namespace std::chrono_literals;

TEST(StalledDisk, CostsOnlyTheDeadline) {
  Daemon daemon({.tcp = true, .started = false});
  const FaultyDisk disk(daemon);
  daemon.start();
  const Prompt prompt = make_prompt(100);
  must(put_state(daemon.client(), hybrid(), prompt));
  uint32_t seed = 1;
  for (const std::string& address : {daemon.socket(), daemon.tcp_address()}) {
    const Client client(Daemon::client_options(address));
    const Hit hit = must(client.lookup(hybrid(), prompt));
    disk->stalled = true;
    EXPECT_TRUE(
        fails(read_like(hit, make_state(hybrid(), prompt), {.timeout = 100ms}), ErrorCode::DeadlineExceeded));
    // More of each than the daemon has threads for.
    for (int put = 0; put < 10; ++put) {
      EXPECT_TRUE(fails(put_state(client, hybrid(), make_prompt(100, ++seed), {.timeout = 50ms}),
                        ErrorCode::DeadlineExceeded));
    }
    EXPECT_TRUE(is_ok(daemon.admin("stats")));
    EXPECT_EQ(must(client.probe(hybrid(), prompt)).tokens, 100);
    disk->stalled = false;
    EXPECT_TRUE(restores(client, hybrid(), prompt, 100));
    EXPECT_TRUE(eventually([&] { return daemon.stat("puts_in_flight") == 0; }));
  }
  // A put that timed out may have been sent in full, and is then stored whole.
  EXPECT_EQ(daemon.stat("tokens") % 100, 0);
}

TEST(Daemon, IsKilledStoppedOrReplacedInMidCall) {
  Daemon daemon({.tcp = true, .arguments = {"--capacity", "64M"}});
  std::atomic<uint32_t> seed = 1;
  std::array<std::atomic<uint64_t>, 2> rounds{};
  std::array<std::atomic<uint64_t>, 2> successes{};
  std::vector<std::jthread> engines;
  for (size_t i = 0; i < 2; ++i) {
    const Client client({.address = i == 0 ? daemon.socket() : daemon.tcp_address(),
                         .lookup_timeout = 300ms,
                         .transfer_timeout = 300ms});
    engines.emplace_back([&, i, client](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++rounds[i]) {
        const Prompt prompt = make_prompt(200, ++seed);
        const bool stored = put_state(client, hybrid(), prompt).has_value();
        const auto match = read_checked(client, hybrid(), prompt);
        successes[i] += stored && match && match->tokens == 200 ? 1 : 0;
      }
    });
  }
  const auto both_rise = [](const std::array<std::atomic<uint64_t>, 2>& counts) {
    const uint64_t before[] = {counts[0], counts[1]};
    return eventually([&] { return counts[0] > before[0] && counts[1] > before[1]; });
  };
  std::mt19937_64 random(fault_seed());
  for (int round = 0; round < (is_long_run() ? 90 : 9) && !HasFailure(); ++round) {
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 20000));
    if (round % 3 == 0) {
      daemon.pause();
      EXPECT_TRUE(both_rise(rounds)) << "a call outlasted its deadline";
      daemon.resume();
    } else {
      daemon.kill();
      if (round % 3 == 2) {
        std::filesystem::remove_all(daemon.data_dir());
      }
      daemon.start();
    }
    EXPECT_TRUE(both_rise(successes)) << "a client didn't recover";
  }
}

TEST(Clients, ThatAreKilledGiveUpTheirLeases) {
  const Daemon daemon;
  must(put_state(daemon.client(), hybrid(), make_prompt(100)));
  for (int i = 0; i < 20; ++i) {
    EXPECT_EQ(run_in_child([&] {
                const Hit hit = must(daemon.client().lookup(hybrid(), make_prompt(100), {.lease = 1h}));
                return hit.tokens() == 100 ? ::raise(SIGKILL) : 1;
              }),
              128 + SIGKILL);
  }
  EXPECT_TRUE(eventually([&] { return daemon.stat("leases") == 0 && daemon.stat("held_bytes") == 0; }));
}

TEST(Descriptors, ThatRunOutInTheDaemonCostNoState) {
  Daemon daemon;
  const Client client({.address = daemon.socket(), .lookup_timeout = 500ms, .transfer_timeout = 500ms});
  const Prompt prompt = make_prompt(600);
  must(put_state(daemon.client(), hybrid(), prompt));
  const pid_t pid = daemon.process().pid();
  rlimit usual{};
  ASSERT_EQ(::prlimit(pid, RLIMIT_NOFILE, nullptr, &usual), 0);
  const auto open = static_cast<rlim_t>(
      std::distance(std::filesystem::directory_iterator(fmt::format("/proc/{}/fd", pid)), {}));
  int failures = 0;
  for (const rlim_t limit : {open + 8, open + 2, open + 1, open, rlim_t{4}}) {
    const rlimit scarce{limit, usual.rlim_max};
    ASSERT_EQ(::prlimit(pid, RLIMIT_NOFILE, &scarce, nullptr), 0);
    failures += read_checked(client, hybrid(), prompt) ? 0 : 1;
    failures += put_state(client, dense(), make_prompt(100, limit), {.sync = true}) ? 0 : 1;
    failures += Client({.address = daemon.socket(), .lookup_timeout = 200ms}).probe(hybrid(), prompt) ? 0 : 1;
  }
  EXPECT_GT(failures, 0);
  ASSERT_EQ(::prlimit(pid, RLIMIT_NOFILE, &usual, nullptr), 0);
  EXPECT_TRUE(restores(daemon.client(), hybrid(), prompt, 600));
  EXPECT_TRUE(eventually(
      [&] { return put_state(client, hybrid(), make_prompt(20, 2), {.sync = true}).has_value(); }));
  EXPECT_EQ(daemon.stat("damaged_files"), 0);
}

}  // namespace
}  // namespace statecache::test
