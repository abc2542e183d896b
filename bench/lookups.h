// Lookups of a long prompt, which two measurements share.
#pragma once

#include "bench/report.h"

namespace statecache::bench {

constexpr uint64_t kLookupsPerRun = 2000;

// Takes and releases a lease on each of the prompts in turn, which are stored whole.
Side lookup_side(std::string label, test::Daemon& daemon, const Manifest& manifest,
                 std::vector<Prompt> prompts);

}  // namespace statecache::bench
