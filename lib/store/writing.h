// What puts and imports both do before they add files. Thread-safe.
#pragma once

#include "store/syncer.h"

namespace statecache::store {

DiskSpace space_of(const Core& core);
// For the holder of the tree's lock.
Status check_writable(const Core& core);
// Syncs if too much is unsynced, and measures the index if its estimate has grown large.
Status prepare_to_write(Core& core, Syncer& syncer);

// Registers it, within kMaxManifests.
Result<ManifestRegistry::Claim> claim_manifest(Core& core, const ModelNamespace& scope,
                                               const Manifest& manifest);
// Forgets the manifests that nothing is stored under.
void remove_unused_manifests(Core& core);

}  // namespace statecache::store
