// Times short passes over memory on the calling thread.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace statecache::bench {

struct Pass {
  size_t bytes = 0;  // what one run counts for
  std::function<void()> run;
};

// In GB/s, over the rounds.
struct PassRate {
  double median = 0;
  double slowest = 0;
  double fastest = 0;
  double cpu_s_per_gib = 0;
};

// Runs the passes in turn, each for 20 ms or once, nine times over.
std::vector<PassRate> time_in_turn(const std::vector<Pass>& passes);

// The index of the pass with the best rate in a short trial.
size_t find_fastest(const std::vector<Pass>& passes);

}  // namespace statecache::bench
