// Finds the manifests that together hold one engine's state, such as one for each rank.
#pragma once

#include <vector>

#include "cli/arguments.h"
#include "statecache/manifest.h"

namespace statecache::cli {

// The manifest, and then the stored ones with the same `statecache.part_of`, which the admin socket lists.
Result<std::vector<Manifest>> parts_of(const Arguments& arguments, const Manifest& manifest);

}  // namespace statecache::cli
