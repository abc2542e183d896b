// Writes the index anew, from the tree and the block files. Lookups and reads go on meanwhile.
#pragma once

#include "store/syncer.h"

namespace statecache::store {

// With `adopt`, files that the tree lacks are added to it, or deleted if they are of no use; no put may be in
// flight then. On a disk that takes no writes the tree is still made whole, and the index follows later.
Status rebuild_index(Core& core, Syncer& syncer, std::string_view why, bool adopt);

}  // namespace statecache::store
