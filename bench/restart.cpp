// A small and a large store: the time from starting the daemon to its first hit, and the rate of lookups.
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

// Small blocks, so that a million take 4 GiB.
Manifest small_blocks() {
  return test::must(Manifest::parse(R"({"version": 1, "identity": {"weights": "bench"}, "block_tokens": 16,
      "tensors": [{"name": "rows", "role": "rows", "dtype": "f16", "shape": ["prefix_tokens", 16]}]})"));
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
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
    const test::Tensors expected = test::make_state(manifest_, prompt);
    const Client client = daemon_.client();
    const auto start = Clock::now();
    daemon_.launch();
    auto hit = client.lookup(manifest_, prompt);
    for (; !hit && daemon_.process().is_running(); hit = client.lookup(manifest_, prompt)) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    const test::Tensors actual = test::must(test::read_like(test::must(std::move(hit)), expected));
    first_hit_s.push_back(seconds_since(start));
    if (actual != expected) {
      throw std::runtime_error("the first hit after a restart gave wrong bytes");
    }
    wait_until_loaded();
    loaded_s.push_back(seconds_since(start));
    peak_mib = std::max(peak_mib, peak_rss_mib(daemon_));
    daemon_.kill();
  }

  // Of prompts from all over the store.
  Side lookups() {
    daemon_.start();
    wait_until_loaded();
    std::vector<Prompt> prompts;
    for (uint64_t count = 0; count < kLookupsPerRun; ++count) {
      prompts.push_back(test::make_prompt(kPromptTokens, count * 7919 % prompts_));
    }
    return lookup_side(fmt::format("{} blocks", prompts_ * kPromptBlocks), daemon_, manifest_,
                       std::move(prompts));
  }

  void print() const {
    const auto [least_s, most_s] = std::ranges::minmax(first_hit_s);
    fmt::print("  {:<18}{:>15.0f}{:>17}{:>11.2f}{:>14.0f}\n",
               fmt::format("{} blocks", prompts_ * kPromptBlocks), median(first_hit_s) * 1000,
               fmt::format("{:.0f} to {:.0f}", least_s * 1000, most_s * 1000), median(loaded_s), peak_mib);
  }

  std::vector<double> first_hit_s;
  std::vector<double> loaded_s;
  double peak_mib = 0;

 private:
  void wait_until_loaded() const {
    test::eventually([&] { return daemon_.admin("status").find("loading") == std::string::npos; },
                     std::chrono::minutes(10));
  }

  const Manifest manifest_ = small_blocks();
  const uint32_t prompts_;
  test::Daemon daemon_;
};

void compare_restarts(Report& report, FilledStore& small, FilledStore& large) {
  for (int round = 0; round < kRounds; ++round) {
    small.restart(round);
    large.restart(round);
  }
  fmt::print("{:<20}{:>15}{:>17}{:>11}{:>14}\n", "Restart", "first hit, ms", "spread", "loaded, s",
             "peak RSS MiB");
  small.print();
  large.print();
  report.add_ratio("restart_scale", median(small.first_hit_s) / median(large.first_hit_s));
}

}  // namespace

void measure_restarts(Report& report) {
  FilledStore small(10'000);
  FilledStore large(1'000'000);
  if (report.wants("restart_scale")) {
    compare_restarts(report, small, large);
  }
  if (report.wants("lookup_scale")) {
    Side many = large.lookups();
    many.ratio = "lookup_scale";
    report.compare("Hits of 100 blocks", Work::calls(kLookupsPerRun), [&] { return small.lookups(); },
                   {many});
  }
}

}  // namespace statecache::bench
