// Lookups of a long prompt, which two measurements share.
#pragma once

#include "bench/report.h"

namespace statecache::bench {

// Real prompts part from what is stored inside a block. This one has other tokens in its last kOwnTokens
// places.
constexpr uint64_t kOwnTokens = 7;
Prompt parted(const Prompt& stored);

constexpr uint64_t kLookupsPerRun = 2000;

// Takes and releases a lease on each of the prompts in turn, which are stored whole.
Side lookup_side(std::string label, test::Daemon& daemon, const Manifest& manifest,
                 std::vector<Prompt> prompts);

}  // namespace statecache::bench
