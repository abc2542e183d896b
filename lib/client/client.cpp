// Lookups. Reads are in hit.cpp, and puts in put.cpp.
#include "statecache/client.h"

#include "client/state.h"
#include "manifest/limits.h"
#include "tensor/paging.h"

namespace statecache {
namespace {

using client::Channel;

constexpr size_t kMaxLeasedBlocks = 4096;  // what one connection may hold

Result<protocol::Lookup> make_lookup(std::span<const Manifest> manifests, const Prompt& prompt,
                                     const LookupOptions& options) {
  if (options.align == 0) {
    return util::invalid("align is 0, expected at least 1");
  }
  protocol::Lookup request{.max_tokens = options.max_tokens, .align = options.align};
  SC_ASSIGN(request.prompt, client::stored_prompt(manifests, prompt));
  for (const Manifest& manifest : manifests) {
    request.manifests.push_back(manifest.id());
  }
  return request;
}

Result<Match> check_match(const Channel& channel, const protocol::Found& found, uint64_t prompt_tokens,
                          const LookupOptions& options) {
  const uint64_t max_tokens = std::min(options.max_tokens, prompt_tokens);
  if (found.tokens > max_tokens || found.tokens % options.align != 0) {
    return channel->reject(fmt::format("the hit has {} tokens, expected a multiple of {} up to {}",
                                       found.tokens, options.align, max_tokens));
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

Status check_omitted(const Channel& channel, const protocol::Found& found,
                     std::span<const Manifest> manifests) {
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

Result<uint32_t> lease_ms_of(std::chrono::milliseconds lease) {
  if (lease.count() <= 0) {
    return util::invalid("the lease is {} ms, expected at least 1; a probe takes none", lease.count());
  }
  return static_cast<uint32_t>(std::min<int64_t>(lease.count(), UINT32_MAX));
}

// How long the daemon may wait for the shared tier. The other half of the time is for its answer.
uint32_t wait_ms_of(const client::Deadline& deadline) {
  return static_cast<uint32_t>(deadline.left().count() / 2);
}

// Takes over what the daemon found, and its lease. `lease` has its pool and manifests already.
Status adopt(const Channel& channel, protocol::Found found, client::Lease& lease) {
  if (found.tokens > 0) {
    SC_TRY(check_omitted(channel, found, lease.manifests));
    lease.omitted = std::move(found.omitted);
    lease.id = found.lease;
    lease.token = channel->lease_token();
  }
  return {};
}

// The daemon's answer for some keyed blocks.
struct BlockAnswer {
  std::vector<protocol::Found> blocks;
  std::shared_ptr<client::SmallBlocks> small_blocks;
};

Result<BlockAnswer> ask_for_blocks(const std::shared_ptr<client::Pool>& pool, Channel& channel,
                                   protocol::LookupBlocks request, const client::Deadline& deadline) {
  if (request.lease_ms == 0 || !channel->takes_block_batches()) {
    SC_ASSIGN(protocol::FoundBlocks reply, channel.call(request, deadline));
    return BlockAnswer{std::move(reply.blocks)};
  }
  const protocol::GetBlocks get{request.manifest, std::move(request.keys), request.lease_ms, request.wait_ms,
                                request.is_reported};
  SC_ASSIGN(protocol::GotBlocks reply, channel.call(get, deadline));
  SC_ASSIGN(auto small_blocks, client::SmallBlocks::receive(pool, channel, reply, deadline));
  return BlockAnswer{std::move(reply.blocks), std::move(small_blocks)};
}

// Calls `visit` with the channel, the answer, a place in that and the checked match, for each key in order.
template <class Visit>
Status find_blocks(const std::shared_ptr<client::Pool>& pool, const Manifest& manifest,
                   std::span<const std::string> keys, uint32_t lease_ms, Timeout timeout, bool is_reported,
                   const Visit& visit) {
  const client::Deadline deadline = pool->lookup_deadline(timeout);
  for (const std::string& key : keys) {
    SC_TRY(model::validate_block_key(key));
  }
  SC_ASSIGN(Channel channel, Channel::borrow(pool, deadline));
  while (!keys.empty()) {
    const auto batch = keys.first(std::min(keys.size(), model::kMaxBlockKeys));
    keys = keys.subspan(batch.size());
    SC_ASSIGN(BlockAnswer answer, ask_for_blocks(pool, channel,
                                                 {manifest.id(),
                                                  {batch.begin(), batch.end()},
                                                  lease_ms,
                                                  wait_ms_of(deadline),
                                                  is_reported && channel->takes_outcomes()},
                                                 deadline));
    if (answer.blocks.size() != batch.size()) {
      return channel->reject(
          fmt::format("it has {} blocks, expected {}", answer.blocks.size(), batch.size()));
    }
    for (size_t block = 0; block < batch.size(); ++block) {
      SC_ASSIGN(const Match match, check_match(channel, answer.blocks[block], manifest.block_tokens(), {}));
      SC_TRY(visit(channel, answer, block, match));
    }
  }
  return {};
}

}  // namespace

Result<Prompt> client::stored_prompt(std::span<const Manifest> manifests, const Prompt& prompt) {
  if (manifests.empty() || manifests.size() > model::kMaxLookupManifests) {
    return util::invalid("the call has {} manifests, expected 1 to {}", manifests.size(),
                         model::kMaxLookupManifests);
  }
  SC_ASSIGN(std::optional<Prompt> paged, model::paged_prompt(manifests.front(), prompt));
  Prompt stored = paged ? *std::move(paged) : Prompt(prompt);
  uint32_t checked_batch = 0;
  for (const Manifest& manifest : manifests) {
    if (std::exchange(checked_batch, manifest.batch()) != manifest.batch()) {
      SC_TRY(model::validate_prompt(stored, manifest.batch()));
    }
  }
  return stored;
}

Client::Client(ClientOptions options)
    : state_(std::make_shared<State>(State{std::make_shared<client::Pool>(std::move(options))})) {}

std::string Client::address() const {
  return state_->pool->address();
}

void Client::report(const Manifest& manifest, const Outcome& outcome) const noexcept {
  state_->pool->report({manifest.id(), outcome});
}

Result<Hit> Client::lookup(const Manifest& manifest, const Prompt& prompt,
                           const LookupOptions& options) const {
  return lookup(std::span(&manifest, 1), prompt, options);
}

Result<Hit> Client::lookup(std::span<const Manifest> manifests, const Prompt& prompt,
                           const LookupOptions& options) const {
  return client::without_exceptions([&]() -> Result<Hit> {
    const client::Deadline deadline = state_->pool->lookup_deadline(options.timeout);
    SC_ASSIGN(protocol::Lookup request, make_lookup(manifests, prompt, options));
    SC_ASSIGN(request.lease_ms, lease_ms_of(options.lease));
    auto hit = std::make_unique<Hit::State>();
    hit->pool = state_->pool;
    hit->manifests.assign(manifests.begin(), manifests.end());

    SC_ASSIGN(Channel channel, Channel::borrow(state_->pool, deadline));
    request.wait_ms = wait_ms_of(deadline);
    request.request = channel->takes_outcomes() ? options.request : 0;
    SC_ASSIGN(protocol::Found found, channel.call(request, deadline));
    SC_ASSIGN(hit->match, check_match(channel, found, request.prompt.length(), options));
    SC_TRY(adopt(channel, std::move(found), *hit));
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
    SC_ASSIGN(protocol::Lookup request, make_lookup(manifests, prompt, options));
    SC_ASSIGN(Channel channel, Channel::borrow(state_->pool, deadline));
    request.wait_ms = wait_ms_of(deadline);
    SC_ASSIGN(const protocol::Found found, channel.call(request, deadline));
    return check_match(channel, found, request.prompt.length(), options);
  });
}

Result<std::vector<uint64_t>> Client::probe_blocks(const Manifest& manifest,
                                                   std::span<const std::string> keys, Timeout timeout,
                                                   bool counts_losses) const {
  return client::without_exceptions([&]() -> Result<std::vector<uint64_t>> {
    std::vector<uint64_t> tokens;
    const auto note = [&](const Channel&, const BlockAnswer&, size_t, const Match& match) {
      tokens.push_back(match.tokens);
      return Status();
    };
    SC_TRY(find_blocks(state_->pool, manifest, keys, 0, timeout, counts_losses, note));
    return tokens;
  });
}

Result<std::vector<Hit>> Client::get_blocks(const Manifest& manifest, std::span<const std::string> keys,
                                            const BlockOptions& options) const {
  return client::without_exceptions([&]() -> Result<std::vector<Hit>> {
    if (keys.size() > kMaxLeasedBlocks) {
      return util::invalid("the call has {} keys; the limit is {}", keys.size(), kMaxLeasedBlocks);
    }
    SC_ASSIGN(const uint32_t lease_ms, lease_ms_of(options.lease));
    std::vector<Hit> hits;
    hits.reserve(keys.size());
    const auto note = [&](const Channel& channel, BlockAnswer& answer, size_t block,
                          const Match& match) -> Status {
      auto hit = std::make_unique<Hit::State>();
      hit->pool = state_->pool;
      hit->manifests = {manifest};
      hit->match = match;
      if (answer.small_blocks != nullptr && answer.small_blocks->has(block)) {
        hit->small_blocks = answer.small_blocks;
        hit->small_block = block;
      }
      SC_TRY(adopt(channel, std::move(answer.blocks[block]), *hit));
      hits.push_back(Hit(std::move(hit)));
      return {};
    };
    SC_TRY(find_blocks(state_->pool, manifest, keys, lease_ms, options.timeout, options.is_reported, note));
    return hits;
  });
}

Result<Admission> Client::admit(const Manifest& manifest, const CaptureRequestShape& request,
                                Timeout timeout) const {
  return client::without_exceptions([&]() -> Result<Admission> {
    const client::Deadline deadline = state_->pool->lookup_deadline(timeout);
    SC_TRY(manifest.peak_size(request));
    SC_ASSIGN(Channel channel, Channel::borrow(state_->pool, deadline));
    protocol::Admit message{manifest.id(), {}, request.batch, request.prompt_tokens, request.max_predictions};
    SC_ASSIGN(const protocol::Admitted reply, channel.call_with_manifest(message, manifest, deadline));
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
    SC_ASSIGN(protocol::Found found, channel.call(protocol::Attach{lease, manifest.id()}, deadline));
    SC_ASSIGN(hit->match, check_match(channel, found, model::kMaxPromptTokens, {}));
    SC_TRY(check_omitted(channel, found, hit->manifests));
    hit->omitted = std::move(found.omitted);
    return Hit(std::move(hit));
  });
}

}  // namespace statecache
