// Describes a lookup or a put for the evictor. Pure functions.
#pragma once

#include "store/read/prefix_matcher.h"
#include "store/space/access_log.h"

namespace statecache::store {

// `hit_tokens` is what the lookup found along the candidate's path.
Access access_of_lookup(const Candidate& candidate, uint64_t hit_tokens);
// `path` is the whole prompt's, with the put's new extents from `reused_tokens` on.
Access access_of_put(const Manifest& manifest, const Path& path, uint64_t reused_tokens);

// Adds the cells of the prompt that an access is for.
void add_cells(Access& access, const Manifest& manifest, const KeyedPrompt& prompt, bool are_asked);

// Adds a keyed block to an access. `stored` is where the store has it, if it does. An engine asks only for
// the blocks that a probe has found, and puts the others, so a put of a new block counts as asking too.
void add_keyed_block(Access& access, const Digest& node, const NodeRef& stored,
                     std::span<const ExtentPtr> attachments, bool is_asked);

}  // namespace statecache::store
