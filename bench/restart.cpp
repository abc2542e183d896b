// A small and a large store: the time from starting the daemon to its first hit and its first put, the rate
// of lookups, and the memory that a block takes.
#include <fmt/core.h>

#include <chrono>
#include <thread>

#include "bench/lookups.h"
#include "bench/measurements.h"
#include "support/must.h"
#include "support/tensors.h"

namespace statecache::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kRounds = 5;
constexpr uint64_t kPromptBlocks = 100;
constexpr uint64_t kPromptTokens = 16 * kPromptBlocks;

// Small blocks, so that a million fit on any disk.
Manifest small_blocks(uint32_t adapter = 0) {
  return test::must(Manifest::parse(
      fmt::format(R"({{"version": 1, "identity": {{"weights": "bench", "adapter": "{}"}}, "block_tokens": 16,
      "tensors": [{{"name": "rows", "role": "rows", "dtype": "f16", "shape": ["prefix_tokens", 16]}}]}})",
                  adapter)));
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Starts the daemon, and tries the call until it succeeds. Gives the seconds that all of that took.
template <class Call>
double seconds_to_first(test::Daemon& daemon, const Call& call) {
  const auto start = Clock::now();
  daemon.launch();
  while (!call()) {
    if (!daemon.process().is_running()) {
      throw std::runtime_error("the daemon didn't start");
    }
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return seconds_since(start);
}

double seconds_to_first_hit(test::Daemon& daemon, const Manifest& manifest, const Prompt& prompt) {
  const test::Tensors expected = test::make_state(manifest, prompt);
  const Client client = daemon.client();
  return seconds_to_first(daemon, [&] {
    const auto hit = client.lookup(manifest, prompt);
    if (hit && test::must(test::read_like(*hit, expected)) != expected) {
      throw std::runtime_error("the first hit after a restart gave wrong bytes");
    }
    return hit.has_value();
  });
}

void wait_until_loaded(const test::Daemon& daemon) {
  test::eventually([&] { return daemon.admin("status").find("loading") == std::string::npos; },
                   std::chrono::minutes(10));
}

class FilledStore {
 public:
  explicit FilledStore(uint32_t blocks) : prompts_(blocks / kPromptBlocks) {
    const Client client = daemon_.client();
    for (uint32_t seed = 0; seed < prompts_; ++seed) {
      test::must(test::put_state(client, manifest_, test::make_prompt(kPromptTokens, seed),
                                 {.sync = seed + 1 == prompts_}));
    }
    daemon_.kill();
  }

  // Each restart follows a SIGKILL, and asks for another prompt.
  void restart(int round) {
    const Prompt prompt = test::make_prompt(kPromptTokens, prompts_ * round / kRounds);
    const auto start = Clock::now();
    first_hit_s.push_back(seconds_to_first_hit(daemon_, manifest_, prompt));
    wait_until_loaded(daemon_);
    loaded_s.push_back(seconds_since(start));
    peak_mib = std::max(peak_mib, peak_rss_mib(daemon_));
    daemon_.kill();

    const Prompt fresh = test::make_prompt(kPromptTokens, prompts_ + round);
    const Client client = daemon_.client();
    first_put_s.push_back(
        seconds_to_first(daemon_, [&] { return test::put_state(client, manifest_, fresh).has_value(); }));
    daemon_.stop();
  }

  // Of prompts from all over the store.
  Side lookups() {
    daemon_.start();
    wait_until_loaded(daemon_);
    std::vector<Prompt> prompts;
    for (uint64_t count = 0; count < kLookupsPerRun; ++count) {
      prompts.push_back(test::make_prompt(kPromptTokens, count * 7919 % prompts_));
    }
    return lookup_side(fmt::format("{} blocks", prompts_ * kPromptBlocks), daemon_, manifest_,
                       std::move(prompts));
  }

  void print() const {
    const auto [least_s, most_s] = std::ranges::minmax(first_hit_s);
    fmt::print("  {:<18}{:>15.0f}{:>17}{:>15.0f}{:>11.2f}{:>14.0f}\n",
               fmt::format("{} blocks", prompts_ * kPromptBlocks), median(first_hit_s) * 1000,
               fmt::format("{:.0f} to {:.0f}", least_s * 1000, most_s * 1000), median(first_put_s) * 1000,
               median(loaded_s), peak_mib);
  }

  std::vector<double> first_hit_s;
  std::vector<double> first_put_s;
  std::vector<double> loaded_s;
  double peak_mib = 0;

 private:
  const Manifest manifest_ = small_blocks();
  const uint32_t prompts_;
  test::Daemon daemon_;
};

void compare_restarts(Report& report, FilledStore& small, FilledStore& large) {
  for (int round = 0; round < kRounds; ++round) {
    small.restart(round);
    large.restart(round);
  }
  fmt::print("{:<20}{:>15}{:>17}{:>15}{:>11}{:>14}\n", "Restart", "first hit, ms", "spread", "first put, ms",
             "loaded, s", "peak RSS MiB");
  small.print();
  large.print();
  report.add_ratio("restart_scale", median(small.first_hit_s) / median(large.first_hit_s));
  report.add_ratio("restart_put_scale", median(small.first_put_s) / median(large.first_put_s));
}

}  // namespace

void measure_restarts(Report& report) {
  FilledStore small(10'000);
  FilledStore large(1'000'000);
  if (report.wants("restart_scale") || report.wants("restart_put_scale")) {
    compare_restarts(report, small, large);
  }
  if (report.wants("lookup_scale")) {
    Side many = large.lookups();
    many.ratio = "lookup_scale";
    report.compare("Hits of 100 blocks", Work::calls(kLookupsPerRun), [&] { return small.lookups(); },
                   {many});
  }
}

// The eviction policy's history and RocksDB's buffers stop growing early, so the figure is what further
// blocks add.
void measure_memory(Report& /*report*/) {
  constexpr uint64_t kPutBlocks = 16;
  constexpr std::array<uint64_t, 2> kBlocks = {200'000, 1'000'000};
  test::Daemon daemon;
  const Client client = daemon.client();
  const Manifest manifest = small_blocks();
  std::array<double, 2> rss{};
  uint32_t puts = 0;
  for (size_t i = 0; i < kBlocks.size(); ++i) {
    for (; puts * kPutBlocks < kBlocks[i]; ++puts) {
      test::must(
          test::put_state(client, manifest, test::make_prompt(kPutBlocks * manifest.block_tokens(), puts)));
    }
    daemon.admin("flush");
    rss[i] = static_cast<double>(rss_bytes(daemon));
  }
  daemon.stop();
  daemon.start();
  wait_until_loaded(daemon);
  fmt::print(
      "Memory, at {} blocks a put\n  RSS is {:.0f} MiB with {} blocks, {:.0f} MiB with {}, and {:.0f} MiB "
      "after a restart.\n",
      kPutBlocks, rss[0] / (1 << 20), kBlocks[0], rss[1] / (1 << 20), kBlocks[1],
      static_cast<double>(rss_bytes(daemon)) / (1 << 20));
  fmt::print("  Each further block took {:.0f} bytes.\n",
             (rss[1] - rss[0]) / static_cast<double>(kBlocks[1] - kBlocks[0]));
}

// As a service with many adapters has them.
void measure_manifests(Report& report) {
  constexpr std::array<uint32_t, 2> kManifests = {1, 4000};
  const Prompt prompt = test::make_prompt(16);
  std::array<double, 2> first_hit_s{};
  for (size_t i = 0; i < kManifests.size(); ++i) {
    test::Daemon daemon;
    const Client client = daemon.client();
    for (uint32_t adapter = 0; adapter < kManifests[i]; ++adapter) {
      test::must(
          test::put_state(client, small_blocks(adapter), prompt, {.sync = adapter + 1 == kManifests[i]}));
    }
    std::vector<double> rounds;
    for (int round = 0; round < kRounds; ++round) {
      daemon.kill();
      rounds.push_back(seconds_to_first_hit(daemon, small_blocks(kManifests[i] * round / kRounds), prompt));
    }
    first_hit_s[i] = median(rounds);
    fmt::print("The first hit after a restart with {} manifests: {:.0f} ms\n", kManifests[i],
               first_hit_s[i] * 1000);
  }
  report.add_ratio("restart_manifests", first_hit_s[0] / first_hit_s[1]);
}

}  // namespace statecache::bench
