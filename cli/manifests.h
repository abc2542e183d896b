// Finds the manifest that a user names: by a file, an id, a label or the output of `manifests`.
#pragma once

#include <span>
#include "cli/command.h"
#include "statecache/manifest.h"

namespace statecache::cli {

inline constexpr Parameter kManifestFlag = {"--manifest", "MANIFEST",
                                            "The manifest's file, id or label; optional if only one matches"};
inline constexpr Parameter kRequiredManifestFlag = {"--manifest", "MANIFEST",
                                                    "The manifest's file, id or label", true};
inline constexpr Parameter kManifestFilterFlag = {"--manifest", "MANIFEST",
                                                  "Select only the manifest with this file, id or label"};

// Only a file with a whole manifest needs no daemon.
Result<Manifest> find_manifest(const Arguments& arguments, const std::string& name);
// The one that --manifest names, or without it, the only one in the namespace.
Result<Manifest> choose_manifest(const Arguments& arguments);

Result<Manifest> stored_manifest(const Arguments& arguments, const std::string& id_or_label);
// The largest 64 of the namespace.
Result<std::vector<Manifest>> stored_manifests(const Arguments& arguments);
// The only one that stored_manifests() returned, or an error that asks for --manifest.
Result<Manifest> only_manifest(const Result<std::vector<Manifest>>& stored);
// Lists them, and asks for --manifest.
Error ambiguous_manifests(std::span<const Manifest> manifests);

// --namespace and --manifest, as words to append to an admin line.
Result<std::string> admin_filter(const Arguments& arguments);

}  // namespace statecache::cli
