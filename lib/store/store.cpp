#include "store/store.h"

#include "manifest/limits.h"
#include "store/block_file.h"
#include "store/budget.h"
#include "store/parts.h"
#include "store/put.h"
#include "store/rating.h"
#include "store/reader.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::store {
namespace {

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

// None if any of the manifests is unknown.
Result<std::vector<Candidate>> candidates_of(const Core& core, const Caller& caller,
                                             const LookupRequest& request) {
  std::vector<Candidate> candidates;
  uint64_t blocks = 0;
  for (const Digest& id : request.manifests) {
    const auto manifest = core.manifests.find(id);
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

// Namespaces share the registry, so a tenant's lookup under a manifest that it holds nothing under must end
// as if nobody did. For the holder of the tree's lock.
bool is_hidden(Core& core, const Caller& caller, std::span<const Digest> manifests) {
  return !core.settings.namespaces.empty() && !std::ranges::all_of(manifests, [&](const Digest& id) {
    return core.tree.scopes().contains({caller.namespace_name, id});
  });
}

std::vector<NamespaceStats> namespace_stats(const Core& core) {
  std::vector<NamespaceStats> all;
  for (const auto& [name, quota] : core.settings.namespaces) {
    const Account account = core.tree.accounts().of(name);
    all.push_back({name, account.used_bytes(), account.held_bytes, quota.quota_bytes, quota.reserved_bytes});
  }
  return all;
}

void count_lookup(Counters& counters, const Found& found) {
  const Match& match = found.match;
  ++counters.lookups;
  counters.hits += match.tokens > 0 ? 1 : 0;
  counters.lookup_tokens += found.wanted_tokens;
  counters.hit_tokens += match.tokens;
  if (match.reason != StopReason::Complete) {
    ++(match.tokens == 0 ? counters.misses : counters.short_hits)[static_cast<size_t>(match.reason)];
  }
}

// Completes a match that isn't a probe's. For the holder of the tree's lock.
Status take_lease(Parts& parts, const Caller& caller, std::span<const Candidate> candidates,
                  std::chrono::milliseconds duration, Found& found) {
  if (found.match.tokens == 0) {
    return {};
  }
  SC_ASSIGN(const LeaseId id, make_lease_id());
  SC_ASSIGN(const Lease* lease,
            parts.leases.take(id, caller, candidates, found.match, duration, parts.core.now_us()));
  found.lease = id;
  for (const Candidate& candidate : candidates) {
    found.prefixes.push_back({candidate.path.step_of(found.match.tokens - 1).node->node, found.match.tokens});
  }
  for (const auto& part : lease->parts) {
    found.omitted.push_back(part->omitted);
    parts.read_ahead.start(part);
  }
  return {};
}

Result<Found> find_block(Parts& parts, const Caller& caller, const Manifest& manifest, const std::string& key,
                         std::chrono::milliseconds lease) {
  PrefixTree& tree = parts.core.tree;
  const ModelNamespace scope{caller.namespace_name, manifest.id()};
  const Entry* node = tree.find(node_of_block(scope, manifest, key));
  if (is_hidden(parts.core, caller, {&scope.manifest, 1})) {
    return Found{.match = {.reason = StopReason::UnknownManifest}};
  }
  const Prompt prompt = prompt_of_block(key, node == nullptr ? 1 : node->tokens.end);
  Candidate candidate{scope, manifest, KeyedPrompt(scope, manifest, prompt, KeyKind::Block)};
  candidate.path = tree.walk(candidate.prompt);
  const auto whole = static_cast<uint32_t>(prompt.length());
  Found found{.match = best_match(tree, {&candidate, 1}, prompt, whole, whole)};
  found.wanted_tokens = node == nullptr ? manifest.block_tokens() : whole;
  if (lease.count() > 0) {
    SC_TRY(take_lease(parts, caller, {&candidate, 1}, lease, found));
  }
  for (PrefixRef& prefix : found.prefixes) {
    prefix.is_keyed = true;
  }
  return found;
}

}  // namespace

Store::Store(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

Store::~Store() = default;

Result<std::unique_ptr<Store>> Store::open(const StoreOptions& options) {
  SC_ASSIGN(DataDir dir, DataDir::open(options.data_dir));
  auto parts = std::make_unique<Parts>(std::move(dir), options.settings);
  SC_TRY(parts->upkeep.open(options.background));
  return std::unique_ptr<Store>(new Store(std::move(parts)));
}

Result<Found> Store::lookup(const Caller& caller, const LookupRequest& request, uint64_t min_tokens) {
  Core& core = parts_->core;
  SC_TRY(check_lookup(request));
  auto keyed = candidates_of(core, caller, request);

  const TreeLock lock(core);
  if (!keyed && !is_hidden(core, caller, request.manifests)) {
    return keyed.error();
  }
  std::vector<Candidate> candidates = keyed ? *std::move(keyed) : std::vector<Candidate>();
  Found found{.match = {.reason = StopReason::UnknownManifest}};
  for (Candidate& candidate : candidates) {
    candidate.path = core.tree.walk(candidate.prompt);
  }
  if (!candidates.empty() && !is_hidden(core, caller, request.manifests)) {
    found.match = best_match(core.tree, candidates, request.prompt, request.max_tokens, request.align);
  }
  if (found.match.tokens < min_tokens) {
    return found;
  }
  if (request.lease.count() == 0) {
    ++core.counters.probes;
    return found;
  }
  found.wanted_tokens = std::min(request.max_tokens, request.prompt.length());
  SC_TRY(take_lease(*parts_, caller, candidates, request.lease, found));
  for (const Candidate& candidate : candidates) {
    rate_lookup(core, candidate, found.match.tokens);
  }
  count_lookup(core.counters, found);
  return found;
}

Result<std::vector<Found>> Store::lookup_blocks(const Caller& caller, const BlockLookupRequest& request) {
  if (request.keys.size() > model::kMaxBlockKeys) {
    return util::invalid("the lookup has {} keys; the limit is {}", request.keys.size(),
                         model::kMaxBlockKeys);
  }
  for (const std::string& key : request.keys) {
    SC_TRY(model::validate_block_key(key));
  }
  Core& core = parts_->core;
  const auto manifest = core.manifests.find(request.manifest);
  std::vector<Found> all;
  for (const std::string& key : request.keys) {
    const TreeLock lock(core);
    auto found = manifest ? find_block(*parts_, caller, *manifest, key, request.lease)
                          : Found{.match = {.reason = StopReason::UnknownManifest}};
    if (!found) {
      for (const Found& earlier : all) {
        parts_->leases.release(caller, earlier.lease);
      }
      return found.error();
    }
    if (request.lease.count() == 0) {
      ++core.counters.probes;
    } else {
      count_lookup(core.counters, *found);
    }
    all.push_back(*std::move(found));
  }
  if (manifest && request.lease.count() > 0) {
    std::vector<Digest> nodes;
    nodes.reserve(request.keys.size());
    for (const std::string& key : request.keys) {
      nodes.push_back(node_of_block({caller.namespace_name, request.manifest}, *manifest, key));
    }
    const TreeLock lock(core);
    rate_block_lookup(core, nodes);
  }
  return all;
}

Result<Found> Store::attach(const Caller& caller, const LeaseId& lease, const Digest& manifest) {
  const TreeLock lock(parts_->core);
  SC_ASSIGN(const Lease* found, parts_->leases.renew(caller, lease));
  SC_ASSIGN(const auto part, part_of(*found, manifest));
  return Found{found->match, lease, {part->omitted}};
}

void Store::release(const Caller& caller, const LeaseId& lease) {
  const TreeLock lock(parts_->core);
  parts_->leases.release(caller, lease);
}

void Store::disconnect(const Caller& caller) {
  const TreeLock lock(parts_->core);
  parts_->leases.release_all(caller.connection);
}

Result<ReadBatch> Store::read(const Caller& caller, const ReadRequest& request) {
  Core& core = parts_->core;
  std::shared_ptr<const LeasePart> part;
  {
    const TreeLock lock(core);
    SC_ASSIGN(const Lease* lease, parts_->leases.renew(caller, request.lease));
    SC_ASSIGN(part, part_of(*lease, request.manifest));
  }
  const LeasePart::Source* culprit = nullptr;
  auto batch = read_batch(core.dir, *part, request, culprit);
  {
    const TreeLock lock(core);
    // A lease that ended meanwhile may have taken its files with it.
    SC_TRY(parts_->leases.renew(caller, request.lease));
    core.counters.disk_errors += !batch && culprit != nullptr && !is_damage(batch.error()) ? 1 : 0;
    for (size_t i = 0; batch && i < batch->files.size(); ++i) {
      for (const auto& item : batch->files[i].items) {
        core.counters.read_bytes += item.segment.bytes;
      }
    }
  }
  if (!batch && culprit != nullptr && is_damage(batch.error())) {
    drop_damaged(core, culprit->entry, batch.error());
    return util::fail(ErrorCode::Damaged, "the stored state of tokens {} to {} is damaged, and was dropped",
                      culprit->tokens.begin, culprit->tokens.end);
  }
  return batch;
}

Status Store::report_damage(const Caller& caller, const LeaseId& lease, uint64_t file_id) {
  std::optional<LeasePart::Source> suspect;
  {
    const TreeLock lock(parts_->core);
    SC_ASSIGN(const Lease* found, parts_->leases.renew(caller, lease));
    for (const auto& part : found->parts) {
      for (const LeasePart::Source& source : part->sources) {
        suspect = source.file.id == file_id ? source : suspect;
      }
    }
  }
  if (!suspect) {
    return util::invalid("the lease has no file {:016x}", file_id);
  }
  Status whole = verify_block_file(parts_->core.dir, suspect->file);
  if (whole || !is_damage(whole.error())) {
    return whole;
  }
  drop_damaged(parts_->core, suspect->entry, whole.error());
  return {};
}

std::optional<Manifest> Store::find_manifest(const Caller& caller, const Digest& id) {
  const TreeLock lock(parts_->core);
  return parts_->core.tree.scopes().contains({caller.namespace_name, id}) ? parts_->core.manifests.find(id)
                                                                          : std::nullopt;
}

Result<std::unique_ptr<Put>> Store::begin_put(const Caller& caller, const Manifest& manifest,
                                              PutSubject subject, std::span<const model::Offer> offers) {
  return store::begin_put(parts_->core, parts_->syncer, caller, manifest, std::move(subject), offers);
}

Result<Admission> Store::admit(const Caller& caller, const Manifest& manifest,
                               const CaptureRequestShape& request) {
  SC_ASSIGN(const PayloadSize size, manifest.peak_size(request));
  const uint64_t tokens = request.prompt_tokens + request.max_predictions - 1;
  if (const uint64_t max_tokens = model::kMaxPromptTokens / manifest.batch(); tokens > max_tokens) {
    return Admission{.size = size,
                     .reason = fmt::format("it reaches {} tokens, and the limit is {}", tokens, max_tokens)};
  }
  return store::admit(parts_->core, caller, manifest, tokens, size);
}

Stats Store::stats() {
  Core& core = parts_->core;
  const TreeLock lock(core);
  return {.held = core.tree.totals(),
          .capacity_bytes = core.settings.capacity_bytes,
          .used_bytes = used_bytes(core),
          .held_bytes = core.tree.held_bytes(),
          .pinned_bytes = core.tree.pinned_bytes(),
          .unsynced_bytes = parts_->syncer.unsynced_bytes(),
          .free_bytes = core.disk.free_bytes,
          .min_free_bytes = min_free_bytes(core.settings, core.disk),
          .manifests = core.manifests.size(),
          .leases = parts_->leases.size(),
          .pins = parts_->pins.size(),
          .loading = core.loading,
          .write_failure = core.write_failure,
          .counters = core.counters,
          .namespaces = namespace_stats(core)};
}

void Store::maintain() {
  parts_->upkeep.run_round();
  (void)parts_->syncer.sync(false);
}

}  // namespace statecache::store
