#include "client/state.h"
#include "manifest/limits.h"

namespace statecache {
namespace {

using protocol::Hint;
using protocol::HintAction;
using PoolPtr = std::shared_ptr<client::Pool>;

Result<uint64_t> send(const PoolPtr& pool, const Hint& hint, const client::Deadline& deadline) {
  SC_ASSIGN(client::Channel channel, client::Channel::borrow(pool, deadline));
  SC_TRY(channel->check_feeds_and_hints());
  SC_ASSIGN(const protocol::Hinted reply, channel.call(hint, deadline));
  return reply.tokens;
}

Result<uint64_t> send_for_prompt(const PoolPtr& pool, Hint hint, std::span<const Manifest> manifests,
                                 const Prompt& prompt, Timeout timeout) {
  const client::Deadline deadline = pool->lookup_deadline(timeout);
  SC_ASSIGN(hint.prompt, client::stored_prompt(manifests, prompt));
  for (const Manifest& manifest : manifests) {
    hint.manifests.push_back(manifest.id());
  }
  return send(pool, hint, deadline);
}

Result<uint64_t> send_for_blocks(const PoolPtr& pool, Hint hint, const Manifest& manifest,
                                 std::span<const std::string> keys, Timeout timeout) {
  const client::Deadline deadline = pool->lookup_deadline(timeout);
  for (const std::string& key : keys) {
    SC_TRY(model::validate_block_key(key));
  }
  hint.manifests = {manifest.id()};
  uint64_t tokens = 0;
  while (!keys.empty()) {
    const auto batch = keys.first(std::min(keys.size(), model::kMaxBlockKeys));
    keys = keys.subspan(batch.size());
    hint.keys.assign(batch.begin(), batch.end());
    SC_ASSIGN(const uint64_t found, send(pool, hint, deadline));
    tokens += found;
  }
  return tokens;
}

Hint retention(std::string_view name, const RetainOptions& options) {
  return {HintAction::Retain, std::string(name),
          static_cast<uint32_t>(std::clamp<int64_t>(options.duration.count(), 0, UINT32_MAX))};
}

}  // namespace

Result<uint64_t> Client::retain(std::string_view name, std::span<const Manifest> manifests,
                                const Prompt& prompt, const RetainOptions& options) const {
  return client::without_exceptions([&] {
    return send_for_prompt(state_->pool, retention(name, options), manifests, prompt, options.timeout);
  });
}

Result<uint64_t> Client::retain_blocks(std::string_view name, const Manifest& manifest,
                                       std::span<const std::string> keys,
                                       const RetainOptions& options) const {
  return client::without_exceptions([&] {
    return send_for_blocks(state_->pool, retention(name, options), manifest, keys, options.timeout);
  });
}

Status Client::release(std::string_view name, Timeout timeout) const {
  return client::without_exceptions([&]() -> Status {
    const Hint hint{HintAction::Release, std::string(name)};
    SC_TRY(send(state_->pool, hint, state_->pool->lookup_deadline(timeout)));
    return {};
  });
}

Result<uint64_t> Client::prefetch(std::span<const Manifest> manifests, const Prompt& prompt,
                                  Timeout timeout) const {
  return client::without_exceptions(
      [&] { return send_for_prompt(state_->pool, {}, manifests, prompt, timeout); });
}

Result<uint64_t> Client::prefetch_blocks(const Manifest& manifest, std::span<const std::string> keys,
                                         Timeout timeout) const {
  return client::without_exceptions(
      [&] { return send_for_blocks(state_->pool, {}, manifest, keys, timeout); });
}

}  // namespace statecache
