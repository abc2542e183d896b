// Tells the eviction policy what is asked for and stored, and gives entries the standing that it answers
// with. For the holder of the tree's lock.
#pragma once

#include "store/core.h"
#include "store/matcher.h"

namespace statecache::store {

void fit_history(Core& core);

// `hit_tokens` is what the lookup found along that path.
void rate_lookup(Core& core, const Candidate& candidate, uint64_t hit_tokens);
// The nodes of keyed blocks that were asked for together.
void rate_block_lookup(Core& core, std::span<const Digest> nodes);
// `path` is the whole prompt's, once the put has placed its files from `reused_tokens` on.
void rate_put(Core& core, const Manifest& manifest, const Path& path, uint64_t reused_tokens);

// Before an entry is evicted. The rows under a checkpoint can't be read without it, and so go next.
void rate_what_is_left(Core& core, const Entry& victim);

}  // namespace statecache::store
