// Finds the stored manifest that a user most likely meant.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/arguments.h"
#include "statecache/manifest.h"

namespace statecache::cli {

struct NearManifest {
  Manifest manifest;
  std::string namespace_name;
  std::vector<ManifestDifference> differences;  // the user's manifest is on the left
};

struct Neighbours {
  std::vector<std::string> other_namespaces;  // those that hold this very manifest
  std::optional<NearManifest> nearest;        // nothing if the store holds no other
};

// Asks the admin socket. Of many manifests it compares 64: first those with the same weights, then the
// largest.
Result<Neighbours> find_neighbours(const Arguments& arguments, const Manifest& manifest,
                                   const std::string& namespace_name);

// Differences that repeat for each layer, such as a dtype, as one.
struct DifferenceGroup {
  ManifestDifference first;
  size_t count = 0;
};
std::vector<DifferenceGroup> group_differences(const std::vector<ManifestDifference>& differences);

}  // namespace statecache::cli
