// Lookups. Reads are in hit.cpp, and puts in put.cpp.
#include "statecache/client.h"

#include "client/state.h"
#include "model/limits.h"

namespace statecache {
namespace {

using client::Channel;

Result<wire::Lookup> make_lookup(std::span<const Manifest> manifests, const Prompt& prompt,
                                 const LookupOptions& options) {
  if (manifests.empty() || manifests.size() > model::kMaxLookupManifests) {
    return util::invalid("the lookup has {} manifests, expected 1 to {}", manifests.size(),
                         model::kMaxLookupManifests);
  }
  if (options.align == 0) {
    return util::invalid("align is 0, expected at least 1");
  }
  wire::Lookup request{.max_tokens = options.max_tokens, .align = options.align};
  uint32_t checked_batch = 0;
  for (const Manifest& manifest : manifests) {
    if (std::exchange(checked_batch, manifest.batch()) != manifest.batch()) {
      SC_TRY(model::validate_prompt(prompt, manifest.batch()));
    }
    request.manifests.push_back(manifest.id());
  }
  request.prompt = prompt;
  return request;
}

Result<Match> check_match(const Channel& channel, const wire::Found& found, uint64_t prompt_tokens,
                          const LookupOptions& options) {
  const uint64_t max_tokens = std::min(options.max_tokens, prompt_tokens);
  const uint32_t align = options.align;
  if (found.tokens > max_tokens || found.tokens % align != 0) {
    return channel->reject(fmt::format("the hit has {} tokens, expected a multiple of {} up to {}",
                                       found.tokens, align, max_tokens));
  }
  if (found.matched_tokens < found.tokens || found.matched_tokens > prompt_tokens) {
    return channel->reject(fmt::format("matched_tokens is {}, expected {} to {}", found.matched_tokens,
                                       found.tokens, prompt_tokens));
  }
  if (found.reason > StopReason::Damaged) {
    return channel->reject(fmt::format("stop reason {} is unknown", static_cast<int>(found.reason)));
  }
  return Match{found.tokens, found.matched_tokens, found.reason, found.prefix_id};
}

Status check_omitted(const Channel& channel, const wire::Found& found, std::span<const Manifest> manifests) {
  if (found.omitted.size() != manifests.size()) {
    return channel->reject(
        fmt::format("the lease has {} parts, expected {}", found.omitted.size(), manifests.size()));
  }
  for (size_t part = 0; part < manifests.size(); ++part) {
    const std::vector<TensorSpec>& tensors = manifests[part].tensors();
    for (const uint32_t tensor : found.omitted[part]) {
      if (tensor >= tensors.size() || !tensors[tensor].optional) {
        return channel->reject(fmt::format("it omits tensor number {}, which isn't optional", tensor));
      }
    }
  }
  return {};
}

}  // namespace

Client::Client(ClientOptions options)
    : state_(std::make_shared<State>(State{std::make_shared<client::Pool>(std::move(options))})) {}

Result<Hit> Client::lookup(const Manifest& manifest, const Prompt& prompt,
                           const LookupOptions& options) const {
  return lookup(std::span(&manifest, 1), prompt, options);
}

Result<Hit> Client::lookup(std::span<const Manifest> manifests, const Prompt& prompt,
                           const LookupOptions& options) const {
  return client::without_exceptions([&]() -> Result<Hit> {
    const client::Deadline deadline = state_->pool->lookup_deadline(options.timeout);
    if (options.lease.count() <= 0) {
      return util::invalid("the lease is {} ms, expected at least 1; probe() takes none",
                           options.lease.count());
    }
    SC_ASSIGN(wire::Lookup request, make_lookup(manifests, prompt, options));
    request.lease_ms = static_cast<uint32_t>(std::min<int64_t>(options.lease.count(), UINT32_MAX));
    auto hit = std::make_unique<Hit::State>();
    hit->pool = state_->pool;
    hit->manifests.assign(manifests.begin(), manifests.end());

    SC_ASSIGN(Channel channel, Channel::borrow(state_->pool, deadline));
    SC_ASSIGN(wire::Found found, channel.call(request, deadline));
    SC_ASSIGN(hit->match, check_match(channel, found, prompt.length(), options));
    if (found.tokens > 0) {
      SC_TRY(check_omitted(channel, found, manifests));
      hit->omitted = std::move(found.omitted);
      hit->id = found.lease;
      hit->token = channel->lease_token();
    }
    return Hit(std::move(hit));
  });
}

Result<Match> Client::probe(const Manifest& manifest, const Prompt& prompt,
                            const LookupOptions& options) const {
  return probe(std::span(&manifest, 1), prompt, options);
}

Result<Match> Client::probe(std::span<const Manifest> manifests, const Prompt& prompt,
                            const LookupOptions& options) const {
  return client::without_exceptions([&]() -> Result<Match> {
    const client::Deadline deadline = state_->pool->lookup_deadline(options.timeout);
    SC_ASSIGN(const wire::Lookup request, make_lookup(manifests, prompt, options));
    SC_ASSIGN(Channel channel, Channel::borrow(state_->pool, deadline));
    SC_ASSIGN(const wire::Found found, channel.call(request, deadline));
    return check_match(channel, found, prompt.length(), options);
  });
}

Result<Admission> Client::admit(const Manifest& manifest, const CaptureRequestShape& request,
                                Timeout timeout) const {
  return client::without_exceptions([&]() -> Result<Admission> {
    const client::Deadline deadline = state_->pool->lookup_deadline(timeout);
    SC_TRY(manifest.peak_size(request));
    SC_ASSIGN(Channel channel, Channel::borrow(state_->pool, deadline));
    wire::Admit message{manifest.id(), {}, request.batch, request.prompt_tokens, request.max_predictions};
    SC_ASSIGN(const wire::Admitted reply, channel.call_with_manifest(message, manifest, deadline));
    return Admission{reply.admitted,
                     {reply.raw_bytes, reply.stored_bytes},
                     reply.fitting_tokens,
                     util::printable(reply.reason)};
  });
}

Result<Hit> Client::attach(const LeaseId& lease, const Manifest& manifest, Timeout timeout) const {
  return client::without_exceptions([&]() -> Result<Hit> {
    const client::Deadline deadline = state_->pool->lookup_deadline(timeout);
    auto hit = std::make_unique<Hit::State>();
    hit->pool = state_->pool;
    hit->manifests = {manifest};
    hit->id = lease;

    SC_ASSIGN(Channel channel, Channel::borrow(state_->pool, deadline));
    SC_ASSIGN(wire::Found found, channel.call(wire::Attach{lease, manifest.id()}, deadline));
    SC_ASSIGN(hit->match, check_match(channel, found, model::kMaxPromptTokens, {}));
    SC_TRY(check_omitted(channel, found, hit->manifests));
    hit->omitted = std::move(found.omitted);
    return Hit(std::move(hit));
  });
}

}  // namespace statecache
