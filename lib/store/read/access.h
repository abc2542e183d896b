// Describes a lookup or a put for the evictor. Pure functions.
#pragma once

#include "store/read/prefix_matcher.h"
#include "store/space/access_log.h"

namespace statecache::store {

// `hit_tokens` is what the lookup found along the candidate's path.
Access access_of_lookup(const Candidate& candidate, uint64_t hit_tokens);
// `path` is the whole prompt's, with the put's new extents from `reused_tokens` on.
Access access_of_put(const Manifest& manifest, const Path& path, uint64_t reused_tokens);

// Adds a keyed block to an access. `stored` is where the store has it, if it does.
void add_keyed_block(Access& access, const Digest& node, const NodeRef& stored,
                     std::span<const ExtentPtr> attachments);

}  // namespace statecache::store
