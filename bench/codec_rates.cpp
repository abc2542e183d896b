#include "bench/codec_rates.h"

#include <algorithm>
#include <chrono>
#include <ctime>

namespace statecache::bench {
namespace {

using Clock = std::chrono::steady_clock;

std::vector<PassRate> time_rounds(const std::vector<Pass>& passes, size_t rounds, Clock::duration length) {
  std::vector<std::vector<double>> rates(passes.size());
  std::vector<std::vector<double>> costs(passes.size());
  for (size_t round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < passes.size(); ++i) {
      const std::clock_t cpu_start = std::clock();
      const Clock::time_point start = Clock::now();
      std::chrono::duration<double> elapsed{};
      double bytes = 0;
      while (elapsed < length) {
        passes[i].run();
        bytes += static_cast<double>(passes[i].bytes);
        elapsed = Clock::now() - start;
      }
      rates[i].push_back(bytes / 1e9 / elapsed.count());
      costs[i].push_back(static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC / bytes * (1 << 30));
    }
  }
  std::vector<PassRate> results;
  for (size_t i = 0; i < passes.size(); ++i) {
    std::ranges::sort(rates[i]);
    std::ranges::sort(costs[i]);
    results.push_back({rates[i][rounds / 2], rates[i].front(), rates[i].back(), costs[i][rounds / 2]});
  }
  return results;
}

}  // namespace

std::vector<PassRate> time_in_turn(const std::vector<Pass>& passes) {
  return time_rounds(passes, 9, std::chrono::milliseconds(20));
}

size_t find_fastest(const std::vector<Pass>& passes) {
  const std::vector<PassRate> rates = time_rounds(passes, 5, std::chrono::milliseconds(3));
  return std::ranges::max_element(rates, {}, &PassRate::fastest) - rates.begin();
}

}  // namespace statecache::bench
