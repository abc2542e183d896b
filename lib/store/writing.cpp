#include "store/writing.h"

#include "store/budget.h"
#include "store/store.h"
#include "store/tenancy.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::store {
namespace {

Status check_manifest_count(Core& core, const ModelNamespace& scope) {
  const TreeLock lock(core);
  const uint64_t own = core.tree.accounts().of(scope.namespace_name).scopes;
  if (!is_at_limit(core.settings, own, core.manifests.size(), kMaxManifests)) {
    return {};
  }
  if (core.settings.namespaces.empty()) {
    return core.manifests.find(scope.manifest)
               ? Status()
               : util::fail(ErrorCode::Busy, "the store holds state under {} manifests, which is the limit",
                            kMaxManifests);
  }
  // Whether another tenant uses the manifest must make no difference.
  return core.tree.scopes().contains(scope)
             ? Status()
             : util::fail(ErrorCode::Busy,
                          "the namespace holds state under {} manifests, and may have no more", own);
}

}  // namespace

// Without a measurement, the write itself will tell.
DiskSpace space_of(const Core& core) {
  const auto space = core.dir.space();
  return space ? *space : DiskSpace{UINT64_MAX / 4, UINT64_MAX / 4};
}

Status check_writable(const Core& core) {
  if (!core.write_failure.empty()) {
    return util::fail(ErrorCode::Io, "the store takes no puts just now: {}", core.write_failure);
  }
  return {};
}

Status prepare_to_write(Core& core, Syncer& syncer) {
  bool must_sync = false;
  bool must_measure = false;
  {
    const TreeLock lock(core);
    must_sync = syncer.unsynced_bytes() > kMaxUnsyncedBytes;
    // Between measurements the estimate only grows, and a burst of puts could fill a small store with it.
    must_measure = core.overhead_bytes > core.settings.capacity_bytes / 4;
  }
  if (must_measure) {
    const uint64_t overhead_bytes = core.dir.measure_overhead_bytes();
    const TreeLock lock(core);
    core.overhead_bytes = with_compaction_room(overhead_bytes, core.settings);
  }
  return must_sync ? syncer.sync(false) : Status();
}

Result<ManifestRegistry::Claim> claim_manifest(Core& core, const ModelNamespace& scope,
                                               const Manifest& manifest) {
  if (core.manifests.size() >= kMaxManifests && !check_manifest_count(core, scope)) {
    remove_unused_manifests(core);
    SC_TRY(check_manifest_count(core, scope));
  }
  return core.manifests.add(manifest);
}

void remove_unused_manifests(Core& core) {
  core.manifests.remove_unused([&] {
    const TreeLock lock(core);
    std::set<Digest> used;
    for (const auto& [key, scope] : core.tree.scopes()) {
      if (scope.totals.files() > 0) {
        used.insert(key.manifest);
      }
    }
    return used;
  });
}

}  // namespace statecache::store
