// Answers lookups: it matches the prompt, takes references to the hit's extents, and enters the lease. It
// owns no state, and changes the tree only by having a damaged file dropped. Thread-safe.
#pragma once

#include "store/index/manifest_registry.h"
#include "store/read/lease_table.h"
#include "store/read/prefix_matcher.h"
#include "store/space/access_log.h"

namespace statecache::store {

class Lookups {
 public:
  // Told of each leased hit. It must not wait.
  using HitListener = std::function<void(const LeasePtr& lease)>;

  // It borrows them all.
  Lookups(const SharedSettings& settings, ManifestRegistry& manifests, const ExtentMap& map,
          StoredExtents& extents, const RemovalHistory& history, RefTracker& refs, LeaseTable& leases,
          AccessLog& accesses, SharedCounters& counters, HitListener on_hit)
      : settings_(settings),
        manifests_(manifests),
        map_(map),
        extents_(extents),
        history_(history),
        refs_(refs),
        leases_(leases),
        accesses_(accesses),
        counters_(counters),
        on_hit_(std::move(on_hit)) {}

  // As in Store.
  Result<LookupResult> lookup(const Caller& caller, const LookupRequest& request, uint64_t min_tokens);
  Result<std::optional<LookupResult>> lookup_in_memory(const Caller& caller, const LookupRequest& request,
                                                       uint64_t min_tokens);
  Result<std::vector<LookupResult>> lookup_blocks(const Caller& caller, const BlockLookupRequest& request);
  // The hits that a lookup would give. It counts nothing, and leaves recency alone.
  Result<std::vector<LeasePtr>> peek(const Caller& caller, const LookupRequest& request);
  Result<std::vector<LeasePtr>> peek(const Caller& caller, const BlockLookupRequest& request);

 private:
  struct Hit {
    Match match{.reason = StopReason::UnknownManifest};
    LeasePtr lease;  // null for a miss or a probe
  };

  bool is_hidden(const Caller& caller, std::span<const Digest> manifests) const;
  // Nothing, or no candidates, where a manifest is unknown to the caller.
  std::optional<Manifest> manifest_for(const Caller& caller, const BlockLookupRequest& request);
  Result<std::vector<Candidate>> candidates_for(const Caller& caller, const LookupRequest& request);
  Hit find_hit(ExtentSource& source, std::span<Candidate> candidates, const LookupRequest& request,
               uint64_t min_tokens, bool takes_lease);
  Hit find_block(const ModelNamespace& scope, const Manifest& manifest, const Digest& node, bool takes_lease,
                 Access& access);
  Result<LookupResult> conclude(const Caller& caller, const LookupRequest& request,
                                std::span<const Candidate> candidates, const Hit& hit);
  void count(std::span<const LookupResult> results, bool are_probes);

  const SharedSettings& settings_;
  ManifestRegistry& manifests_;
  const ExtentMap& map_;
  StoredExtents& extents_;
  const RemovalHistory& history_;
  RefTracker& refs_;
  LeaseTable& leases_;
  AccessLog& accesses_;
  SharedCounters& counters_;
  const HitListener on_hit_;
};

}  // namespace statecache::store
