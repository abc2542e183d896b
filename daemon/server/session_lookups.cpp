// A session's lookups, which may wait for the shared tier.
#include "daemon/server/session.h"
#include "manifest/limits.h"
#include "util/try.h"

namespace statecache::daemon {
namespace {

using std::chrono::milliseconds;

// The shortest local hit for which the bucket isn't asked.
uint64_t enough_tokens(const store::LookupRequest& request, uint64_t min_gain) {
  uint64_t wanted = std::min(request.max_tokens, request.prompt.length());
  wanted -= wanted % std::max(request.align, 1U);
  return wanted == 0 ? 0 : wanted - std::min(wanted, min_gain) + 1;
}

void keep_from_expiry(Service& service, const store::Found& found) {
  if (service.tier() == nullptr) {
    return;
  }
  if (const milliseconds life = service.config()->store.time_to_live; life.count() > 0) {
    for (const store::PrefixRef& prefix : found.prefixes) {
      service.tier()->note_hit(prefix, life);
    }
  }
}

}  // namespace

protocol::Found to_wire(store::Found found) {
  const Match& match = found.match;
  return {match.tokens, match.matched_tokens,     match.reason,
          found.lease,  std::move(found.omitted), match.prefix_id};
}

remote::Tier* Session::usable_tier() const {
  return service_.draining ? nullptr : service_.tier();
}

Result<Reply> Session::answer_or_defer(std::shared_ptr<remote::Wait> wait, Clock::time_point started,
                                       uint32_t wait_ms, std::function<Result<Reply>()> answer) {
  if (wait == nullptr) {
    return answer();
  }
  const milliseconds time = std::min(milliseconds(wait_ms), service_.config()->tier.lookup_timeout);
  return Reply{.deferral = Deferral{std::move(wait), started + time, std::move(answer)}};
}

Result<Reply> Session::lookup(uint32_t request_id, util::Bytes message) {
  const auto started = Clock::now();
  SC_ASSIGN(protocol::Lookup asked, protocol::decode<protocol::Lookup>(message));
  const auto request = std::make_shared<const store::LookupRequest>(
      store::LookupRequest{std::move(asked.manifests), std::move(asked.prompt), asked.max_tokens, asked.align,
                           milliseconds(asked.lease_ms)});
  remote::Tier* tier = usable_tier();
  const uint64_t enough = tier == nullptr ? 0 : enough_tokens(*request, service_.config()->tier.min_tokens);
  SC_ASSIGN(store::Found found, store_.lookup(caller_, *request, enough));
  if (tier == nullptr || found.match.tokens >= enough) {
    return reply_with(std::move(found), *request, request_id, started);
  }
  return answer_or_defer(tier->fetch(caller_.namespace_name, request, service_.config()->tier.lookup_timeout),
                         started, asked.wait_ms, [this, request, request_id, started]() -> Result<Reply> {
                           SC_ASSIGN(store::Found later, store_.lookup(caller_, *request));
                           return reply_with(std::move(later), *request, request_id, started);
                         });
}

Reply Session::reply_with(store::Found found, const store::LookupRequest& request, uint32_t request_id,
                          Clock::time_point started) {
  service_.latency(Call::Lookup).add(started);
  if (request.lease.count() > 0) {
    count_lookup(found);
    keep_from_expiry(service_, found);
    if (const auto trace = service_.trace();
        trace && model::validate_prompt(request.prompt, request.prompt.tokens.size())) {
      trace->record(caller_.namespace_name, request.manifests.front(), request.prompt);
    }
  }
  return {.frame = protocol::make_frame(to_wire(std::move(found)), request_id)};
}

Result<Reply> Session::lookup_blocks(uint32_t request_id, util::Bytes message) {
  const auto started = Clock::now();
  SC_ASSIGN(protocol::LookupBlocks asked, protocol::decode<protocol::LookupBlocks>(message));
  store::BlockLookupRequest request{asked.manifest, std::move(asked.keys), milliseconds(asked.lease_ms)};
  std::shared_ptr<remote::Wait> wait;
  if (remote::Tier* tier = usable_tier(); tier != nullptr && request.keys.size() <= model::kMaxBlockKeys) {
    wait = tier->fetch_blocks(caller_.namespace_name, request, service_.config()->tier.lookup_timeout);
  }
  const auto answer = [this, request = std::move(request), request_id, started]() -> Result<Reply> {
    SC_ASSIGN(std::vector<store::Found> all, store_.lookup_blocks(caller_, request));
    service_.latency(Call::Lookup).add(started);
    protocol::FoundBlocks reply;
    for (store::Found& found : all) {
      if (request.lease.count() > 0) {
        count_lookup(found);
        keep_from_expiry(service_, found);
      }
      reply.blocks.push_back(to_wire(std::move(found)));
    }
    return Reply{.frame = protocol::make_frame(reply, request_id)};
  };
  return answer_or_defer(std::move(wait), started, asked.wait_ms, answer);
}

void Session::count_lookup(const store::Found& found) {
  service_.clients().update(*client_, [&](ClientRecord& client) {
    ++client.lookups;
    client.hits += found.match.tokens > 0 ? 1 : 0;
    client.lookup_tokens += found.wanted_tokens;
    client.hit_tokens += found.match.tokens;
  });
}

}  // namespace statecache::daemon
