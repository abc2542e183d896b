#include "store/read/lookups.h"

#include "manifest/limits.h"
#include "store/read/access.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// An extent can be removed between the walk and the reference to it. The lookup then walks again.
constexpr int kMaxWalks = 8;

Status check_lookup(const LookupRequest& request) {
  if (request.manifests.empty() || request.manifests.size() > model::kMaxLookupManifests) {
    return util::invalid("the lookup has {} manifests, expected 1 to {}", request.manifests.size(),
                         model::kMaxLookupManifests);
  }
  if (request.align == 0) {
    return util::invalid("align is 0, expected at least 1");
  }
  return {};
}

Status check_lookup(const BlockLookupRequest& request) {
  if (request.keys.size() > model::kMaxBlockKeys) {
    return util::invalid("the lookup has {} keys; the limit is {}", request.keys.size(),
                         model::kMaxBlockKeys);
  }
  for (const std::string& key : request.keys) {
    SC_TRY(model::validate_block_key(key));
  }
  return {};
}

// None if `find_manifest` lacks any of them.
template <class FindManifest>
Result<std::vector<Candidate>> candidates_of(const Caller& caller, const LookupRequest& request,
                                             const FindManifest& find_manifest) {
  std::vector<Candidate> candidates;
  uint64_t blocks = 0;
  for (const Digest& id : request.manifests) {
    const std::optional<Manifest> manifest = find_manifest(id);
    if (!manifest) {
      return std::vector<Candidate>();
    }
    SC_TRY(model::validate_prompt(request.prompt, manifest->batch()));
    if ((blocks += request.prompt.length() / manifest->block_tokens()) > kMaxLookupBlocks) {
      return util::invalid("the lookup spans more than {} blocks; raise block_tokens", kMaxLookupBlocks);
    }
    const ModelNamespace scope{caller.namespace_name, id};
    candidates.push_back({scope, *manifest, KeyedPrompt(scope, *manifest, request.prompt)});
  }
  return candidates;
}

// Null if one of the extents has been removed.
LeasePtr lease_of(const Match& match, std::vector<LeasePart> parts, RefTracker& tracker) {
  ExtentRefs refs(tracker);
  if (!std::ranges::all_of(parts, [&](const LeasePart& part) { return refs.add_all(part.ranges); })) {
    return nullptr;
  }
  return std::make_shared<const Lease>(match, std::move(parts), std::move(refs));
}

bool is_removal(StopReason reason) {
  return reason == StopReason::Evicted || reason == StopReason::Expired || reason == StopReason::Damaged;
}

void describe_lease(const Lease& lease, const LeaseId& id, bool is_keyed, bool is_reported,
                    LookupResult& result) {
  if (is_reported) {
    lease.note_read({0, UINT64_MAX});
  }
  result.lease = id;
  for (const LeasePart& part : lease.parts) {
    const auto last_rows = std::ranges::find(part.ranges.rbegin(), part.ranges.rend(), ExtentKind::Rows,
                                             [](const FileRange& range) { return range.extent->kind; });
    result.prefixes.push_back({last_rows->last_node().key(), lease.match.tokens, is_keyed});
    result.omitted.push_back(part.omitted());
  }
}

}  // namespace

// Namespaces share the registry, so a tenant's lookup under a manifest that it holds nothing under must end
// as if nobody did.
bool Lookups::is_hidden(const Caller& caller, std::span<const Digest> manifests) const {
  return !settings_.get()->namespaces.empty() && !std::ranges::all_of(manifests, [&](const Digest& id) {
    return map_.has_model({caller.namespace_name, id});
  });
}

std::optional<Manifest> Lookups::manifest_for(const Caller& caller, const BlockLookupRequest& request) {
  return is_hidden(caller, {&request.manifest, 1}) ? std::nullopt
                                                   : manifests_.find_readable(request.manifest);
}

Result<std::vector<Candidate>> Lookups::candidates_for(const Caller& caller, const LookupRequest& request) {
  SC_TRY(check_lookup(request));
  if (is_hidden(caller, request.manifests)) {
    return std::vector<Candidate>();
  }
  return candidates_of(caller, request, [&](const Digest& id) { return manifests_.find_readable(id); });
}

Lookups::Hit Lookups::find_hit(ExtentSource& source, std::span<Candidate> candidates,
                               const LookupRequest& request, uint64_t min_tokens, bool takes_lease) {
  if (candidates.empty()) {
    return {};
  }
  for (int walks = 0; walks < kMaxWalks; ++walks) {
    for (Candidate& candidate : candidates) {
      candidate.path = {};
      (void)walk(source, candidate.prompt.blocks(), candidate.path);  // a failure only shortens the hit
    }
    Hit hit{best_match(candidates, request.prompt, request.max_tokens, request.align, map_, history_)};
    if (std::ranges::any_of(candidates,
                            [](const Candidate& each) { return each.path.has_lost_an_extent(); })) {
      continue;
    }
    if (!takes_lease || hit.match.tokens < std::max<uint64_t>(min_tokens, 1)) {
      return hit;
    }
    std::vector<LeasePart> parts;
    for (const Candidate& candidate : candidates) {
      parts.push_back({candidate.manifest, ranges_of(candidate.manifest, candidate.path, hit.match.tokens)});
    }
    if ((hit.lease = lease_of(hit.match, std::move(parts), refs_))) {
      return hit;
    }
    std::this_thread::yield();
  }
  return {{.reason = StopReason::Evicted}};
}

Result<LookupResult> Lookups::conclude(const Caller& caller, const LookupRequest& request,
                                       std::span<const Candidate> candidates, const Hit& hit) {
  LookupResult result{.match = hit.match};
  const bool is_probe = request.lease.count() == 0;
  if (hit.lease) {
    SC_ASSIGN(const auto ids, leases_.add(caller, {&hit.lease, 1}, request.lease));
    describe_lease(*hit.lease, ids.front(), false, request.is_reported, result);
    on_hit_(hit.lease);
  }
  if (!is_probe) {
    result.wanted_tokens = std::min(request.max_tokens, request.prompt.length());
    result.former_tokens = hit.match.matched_tokens;
    if (is_removal(hit.match.reason) && !candidates.empty()) {
      const auto reach_of = [](const Candidate& each) { return each.path.reach(); };
      const Candidate& shortest = *std::ranges::min_element(candidates, {}, reach_of);
      result.former_tokens = history_.former_tokens(shortest.prompt, shortest.path.reach());
    }
    for (const Candidate& candidate : candidates) {
      accesses_.add(access_of_lookup(candidate, hit.match.tokens));
    }
  }
  count({&result, 1}, is_probe);
  return result;
}

Result<LookupResult> Lookups::lookup(const Caller& caller, const LookupRequest& request,
                                     uint64_t min_tokens) {
  SC_ASSIGN(auto candidates, candidates_for(caller, request));
  const Hit hit = find_hit(extents_, candidates, request, min_tokens, request.lease.count() > 0);
  if (hit.match.tokens < min_tokens) {
    return LookupResult{.match = hit.match};
  }
  return conclude(caller, request, candidates, hit);
}

Result<std::optional<LookupResult>> Lookups::lookup_in_memory(const Caller& caller,
                                                              const LookupRequest& request,
                                                              uint64_t min_tokens) {
  SC_TRY(check_lookup(request));
  if (is_hidden(caller, request.manifests)) {
    return std::nullopt;
  }
  SC_ASSIGN(auto candidates,
            candidates_of(caller, request, [&](const Digest& id) { return manifests_.find_cached(id); }));
  CachedExtents source(extents_);
  const Hit hit = find_hit(source, candidates, request, min_tokens, request.lease.count() > 0);
  if (candidates.empty() || source.needed_the_disk() || hit.match.tokens < min_tokens) {
    return std::nullopt;
  }
  SC_ASSIGN(LookupResult result, conclude(caller, request, candidates, hit));
  return std::optional(std::move(result));
}

// A block is found whole or not at all.
Lookups::Hit Lookups::find_block(const ModelNamespace& scope, const Manifest& manifest, const Digest& node,
                                 bool takes_lease, Access& access) {
  const auto found = extents_.find(node);
  if (!found || !*found) {
    add_keyed_block(access, node, {}, {}, true);
    return {{.reason = why_absent(node, scope, map_, history_)}};
  }
  const uint64_t tokens = found->tokens().end;
  const Path path{{{{found->extent, {0, tokens}, found->index}, extents_.attachments_of(*found->extent)}}};
  add_keyed_block(access, node, *found, path.steps.front().attachments(), true);
  if (longest_hit(manifest, path, tokens) < tokens) {
    const bool lacks_state =
        model::last_length_without_checkpoint(manifest, tokens) < tokens && !checkpoint_at(path, tokens);
    const auto removal = history_.find(node, lacks_state ? ExtentKind::Checkpoint : ExtentKind::Window);
    const StopReason lack = lacks_state ? StopReason::NoCheckpoint : StopReason::IncompleteWindow;
    return {{0, tokens, removal ? removal->reason : lack, node}};
  }
  Hit hit{{tokens, tokens, StopReason::Complete, node}};
  if (takes_lease) {
    std::vector<LeasePart> parts;
    parts.push_back({manifest, ranges_of(manifest, path, tokens)});
    if (!(hit.lease = lease_of(hit.match, std::move(parts), refs_))) {
      return {{.reason = StopReason::Evicted}};
    }
  }
  return hit;
}

Result<std::vector<LookupResult>> Lookups::lookup_blocks(const Caller& caller,
                                                         const BlockLookupRequest& request) {
  SC_TRY(check_lookup(request));
  const ModelNamespace scope{caller.namespace_name, request.manifest};
  const auto manifest = manifest_for(caller, request);
  const bool takes_leases = request.lease.count() > 0;
  std::vector<LookupResult> results(request.keys.size(), {.match = Hit().match});
  std::vector<LeasePtr> leases;
  Access access{.namespace_name = caller.namespace_name, .manifest = manifest};
  for (size_t i = 0; manifest && i < results.size(); ++i) {
    const Digest node = node_of_block(scope, *manifest, request.keys[i]);
    Hit hit = find_block(scope, *manifest, node, takes_leases, access);
    const bool is_stored = hit.match.matched_tokens > 0;
    access.stored += is_stored && access.stored == i ? 1 : 0;
    results[i] = {.match = hit.match,
                  .wanted_tokens = is_stored ? hit.match.matched_tokens : manifest->block_tokens()};
    const auto removal =
        !is_stored && is_removal(hit.match.reason) ? history_.find(node, ExtentKind::Rows) : std::nullopt;
    results[i].former_tokens = removal ? removal->end_token : hit.match.matched_tokens;
    if (hit.lease) {
      leases.push_back(std::move(hit.lease));
    }
  }
  if (takes_leases && manifest) {
    SC_ASSIGN(const auto ids, leases_.add(caller, leases, request.lease));
    size_t next = 0;
    for (LookupResult& result : results) {
      if (result.match.tokens > 0) {
        describe_lease(*leases[next], ids[next], true, request.is_reported, result);
        on_hit_(leases[next++]);
      }
    }
    accesses_.add(std::move(access));
  }
  count(results, !takes_leases);
  return results;
}

Result<std::vector<LeasePtr>> Lookups::peek(const Caller& caller, const LookupRequest& request) {
  SC_ASSIGN(auto candidates, candidates_for(caller, request));
  std::vector<LeasePtr> hits;
  if (Hit hit = find_hit(extents_, candidates, request, 0, true); hit.lease) {
    hits.push_back(std::move(hit.lease));
  }
  return hits;
}

Result<std::vector<LeasePtr>> Lookups::peek(const Caller& caller, const BlockLookupRequest& request) {
  SC_TRY(check_lookup(request));
  const ModelNamespace scope{caller.namespace_name, request.manifest};
  const auto manifest = manifest_for(caller, request);
  std::vector<LeasePtr> hits;
  Access unreported;
  for (size_t i = 0; manifest && i < request.keys.size(); ++i) {
    const Digest node = node_of_block(scope, *manifest, request.keys[i]);
    if (Hit hit = find_block(scope, *manifest, node, true, unreported); hit.lease) {
      hits.push_back(std::move(hit.lease));
    }
  }
  return hits;
}

void Lookups::count(std::span<const LookupResult> results, bool are_probes) {
  if (are_probes) {
    counters_.add(&Counters::probes, results.size());
    return;
  }
  counters_.with([&](Counters& counters) {
    for (const LookupResult& result : results) {
      const Match& match = result.match;
      ++counters.lookups;
      counters.hits += match.tokens > 0 ? 1 : 0;
      counters.lookup_tokens += result.wanted_tokens;
      counters.hit_tokens += match.tokens;
    }
  });
}

}  // namespace statecache::store
