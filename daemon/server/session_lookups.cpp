// A session's lookups and hints, which may go to the shared tier.
#include "daemon/server/session.h"
#include "manifest/limits.h"
#include "util/try.h"

namespace statecache::daemon {
namespace {

using std::chrono::milliseconds;

// It takes the message's prompt.
store::LookupRequest request_of(protocol::Lookup& asked) {
  return {std::move(asked.manifests),   std::move(asked.prompt), asked.max_tokens, asked.align,
          milliseconds(asked.lease_ms), asked.request != 0};
}

std::vector<protocol::Found> all_to_wire(std::vector<store::LookupResult> results) {
  std::vector<protocol::Found> all;
  all.reserve(results.size());
  for (store::LookupResult& found : results) {
    all.push_back(to_wire(std::move(found)));
  }
  return all;
}

}  // namespace

protocol::Found to_wire(store::LookupResult found) {
  const Match& match = found.match;
  return {match.tokens, match.matched_tokens,     match.reason,
          found.lease,  std::move(found.omitted), match.prefix_id};
}

remote::Tier* Session::usable_tier() const {
  return service_.draining ? nullptr : service_.tier();
}

milliseconds Session::time_to_live() const {
  return store::time_to_live_in(service_.config()->store, caller_.namespace_name);
}

void Session::note_hits(std::span<const store::LookupResult> results) {
  if (service_.tier() == nullptr) {
    return;
  }
  std::vector<store::PrefixRef> prefixes;
  for (const store::LookupResult& found : results) {
    prefixes.insert(prefixes.end(), found.prefixes.begin(), found.prefixes.end());
  }
  service_.tier()->note_hits(prefixes, time_to_live());
}

Result<Reply> Session::answer_or_defer(remote::Fetch fetch, Clock::time_point started, uint32_t wait_ms,
                                       std::function<Result<Reply>()> answer) {
  if (fetch.wait == nullptr) {
    return answer();
  }
  const milliseconds time = std::min(milliseconds(wait_ms), fetch.timeout);
  return Reply{.deferral = Deferral{std::move(fetch.wait), started + time, std::move(answer)}};
}

Result<Reply> Session::lookup(uint32_t request_id, util::Bytes message) {
  const auto started = Clock::now();
  SC_ASSIGN(protocol::Lookup asked, protocol::decode<protocol::Lookup>(message));
  const auto request = std::make_shared<const store::LookupRequest>(request_of(asked));
  remote::Tier* tier = usable_tier();
  const uint64_t enough = tier == nullptr ? 0 : remote::enough_tokens(*request, service_.config()->tier);
  SC_ASSIGN(store::LookupResult found, store_.lookup(caller_, *request, enough));
  if (tier == nullptr || found.match.tokens >= enough) {
    return reply_with(std::move(found), *request, asked.request, request_id, started);
  }
  return answer_or_defer(
      tier->fetch(caller_.namespace_name, request, found.match.tokens, service_.config()->tier), started,
      asked.wait_ms, [this, request, number = asked.request, request_id, started]() -> Result<Reply> {
        SC_ASSIGN(store::LookupResult later, store_.lookup(caller_, *request));
        return reply_with(std::move(later), *request, number, request_id, started);
      });
}

Result<std::optional<Reply>> Session::lookup_in_memory(uint32_t request_id, util::Bytes message) {
  const auto started = Clock::now();
  SC_ASSIGN(protocol::Lookup asked, protocol::decode<protocol::Lookup>(message));
  const store::LookupRequest request = request_of(asked);
  if (request.manifests.size() * message.size() > kMaxQuickMessageBytes) {
    return std::nullopt;
  }
  const uint64_t enough =
      usable_tier() == nullptr ? 0 : remote::enough_tokens(request, service_.config()->tier);
  SC_ASSIGN(std::optional<store::LookupResult> found, store_.lookup_in_memory(caller_, request, enough));
  if (!found) {
    return std::nullopt;
  }
  return std::optional(reply_with(*std::move(found), request, asked.request, request_id, started));
}

Reply Session::reply_with(store::LookupResult found, const store::LookupRequest& request,
                          uint64_t request_number, uint32_t request_id, Clock::time_point started) {
  service_.latency(Call::Lookup).add(started);
  if (request.lease.count() > 0) {
    count_lookups({&found, 1}, service_.meter().note_lookup(series_of(request.manifests.front()),
                                                            request.prompt, found, request_number));
    note_hits({&found, 1});
    if (const auto trace = service_.trace();
        trace && model::validate_prompt(request.prompt, request.prompt.tokens.size())) {
      trace->record_lookup(caller_.namespace_name, request);
    }
  }
  return {.frame = protocol::make_frame(to_wire(std::move(found)), request_id)};
}

Result<Reply> Session::lookup_blocks(const protocol::FrameHeader& header, util::Bytes message) {
  const auto started = Clock::now();
  // GetBlocks has the same fields.
  SC_ASSIGN(protocol::LookupBlocks asked, protocol::decode<protocol::LookupBlocks>(message));
  store::BlockLookupRequest request{asked.manifest, std::move(asked.keys), milliseconds(asked.lease_ms),
                                    asked.is_reported};
  remote::Fetch fetch;
  if (remote::Tier* tier = usable_tier(); tier != nullptr && request.keys.size() <= model::kMaxBlockKeys) {
    fetch = tier->fetch_blocks(caller_.namespace_name, request, service_.config()->tier);
  }
  auto answer = [this, request = std::move(request), header, started]() -> Result<Reply> {
    SC_ASSIGN(std::vector<store::LookupResult> results, store_.lookup_blocks(caller_, request));
    service_.latency(Call::Lookup).add(started);
    const usage::Totals counted = service_.meter().note_blocks(series_of(request.manifest), request, results);
    if (request.lease.count() > 0) {
      count_lookups(results, counted);
      note_hits(results);
    }
    if (header.type == protocol::MessageType::GetBlocks) {
      return reply_with_small_blocks(request.manifest, std::move(results), header.request_id);
    }
    return Reply{.frame = protocol::make_frame(protocol::FoundBlocks{all_to_wire(std::move(results))},
                                               header.request_id)};
  };
  return answer_or_defer(std::move(fetch), started, asked.wait_ms, std::move(answer));
}

Reply Session::reply_with_small_blocks(const Digest& manifest, std::vector<store::LookupResult> results,
                                       uint32_t request_id) {
  store::WholeBlocks small = store_.read_small_blocks(caller_, results);
  count_restored(manifest, small.batch);
  Reply reply;
  const uint64_t bytes = attach_payload(small.batch, reply);
  const protocol::GotBlocks got{all_to_wire(std::move(results)), std::move(small.batch.reads),
                                std::move(small.block_of)};
  reply.frame = protocol::make_frame(got, request_id, bytes);
  service_.clients().update(*client_, [&](ClientRecord& client) { client.read_bytes += bytes; });
  return reply;
}

Result<protocol::Hinted> Session::serve(protocol::Hint&& hint) {
  using protocol::HintAction;
  if (hint.action > HintAction::Release || (!hint.keys.empty() && hint.manifests.size() != 1)) {
    return util::invalid("the hint's action is unknown, or it has keys without exactly one manifest");
  }
  if (const Right held = right(); hint.action != HintAction::Prefetch && held != Right::Write) {
    return refuse(held);
  }
  if (hint.action == HintAction::Release) {
    SC_TRY(store_.end_retention(caller_, hint.name));
    return protocol::Hinted{};
  }
  const store::HintSubject subject =
      hint.keys.empty()
          ? store::HintSubject(store::LookupRequest{std::move(hint.manifests), std::move(hint.prompt)})
          : store::BlockLookupRequest{hint.manifests.front(), std::move(hint.keys)};
  SC_ASSIGN(const uint64_t tokens,
            hint.action == HintAction::Prefetch
                ? prefetch(subject)
                : store_.retain(caller_, subject, hint.name, milliseconds(hint.duration_ms)));
  return protocol::Hinted{tokens};
}

// A fetch goes on with nobody waiting for it.
Result<uint64_t> Session::prefetch(const store::HintSubject& subject) {
  SC_ASSIGN(const uint64_t tokens, store_.prefetch(caller_, subject));
  remote::Tier* tier = usable_tier();
  if (tier == nullptr) {
    return tokens;
  }
  const auto config = service_.config();
  if (const auto* blocks = std::get_if<store::BlockLookupRequest>(&subject)) {
    tier->fetch_blocks(caller_.namespace_name, *blocks, config->tier);
  } else {
    tier->fetch(caller_.namespace_name,
                std::make_shared<const store::LookupRequest>(std::get<store::LookupRequest>(subject)), tokens,
                config->tier);
  }
  return tokens;
}

void Session::credit(const usage::Totals& counted) {
  service_.clients().update(*client_, [&](ClientRecord& client) {
    client.prompt_tokens += counted.prompt_tokens;
    client.restored_tokens += counted.restored_tokens;
  });
}

void Session::count_restored(const Digest& manifest, const store::ReadBatch& batch) {
  if (batch.restored_tokens > 0) {
    credit(service_.meter().note_read(series_of(manifest), batch.restored_tokens));
  }
}

void Session::count_lookups(std::span<const store::LookupResult> results, const usage::Totals& counted) {
  service_.clients().update(*client_, [&](ClientRecord& client) {
    client.prompt_tokens += counted.prompt_tokens;
    for (const store::LookupResult& found : results) {
      ++client.lookups;
      client.hits += found.match.tokens > 0 ? 1 : 0;
      client.lookup_tokens += found.wanted_tokens;
      client.hit_tokens += found.match.tokens;
    }
  });
}

}  // namespace statecache::daemon
