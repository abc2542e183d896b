// Recognises text that was in earlier prompts, to tell new tokens from those that a cache could have served.
// It keeps short hashes of a sample of the text, in memory alone. Thread-safe, and it takes no lock.
#pragma once

#include <atomic>
#include <vector>

#include "daemon/usage/totals.h"
#include "statecache/prompt.h"
#include "tensor/segment.h"

namespace statecache::daemon::usage {

struct LostRange {
  model::Range tokens;
  Loss loss = Loss::Diverged;
};

class SeenText {
 public:
  // The parts of `missed` that were seen before, in order. It remembers `missed` for later calls.
  std::vector<LostRange> recognise(const Series& series, const Prompt& prompt, model::Range missed);

 private:
  // About four million tokens of text, in 2 MiB.
  std::vector<std::atomic<uint64_t>> slots_ = std::vector<std::atomic<uint64_t>>(1 << 18);
};

}  // namespace statecache::daemon::usage
