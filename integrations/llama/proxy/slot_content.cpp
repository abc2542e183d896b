#include "llama/proxy/slot_content.h"

#include <algorithm>

namespace statecache::proxy {
namespace {

constexpr uint64_t kTokensMovedPerTokenComputed = 64;
// A template may end a prompt with tokens that the next turn's lacks.
constexpr uint64_t kMaxDroppedTokens = 32;

uint64_t latest_checkpoint(const SlotContent& content, uint64_t limit) {
  uint64_t latest = 0;
  for (const uint64_t checkpoint : content.checkpoints) {
    latest = checkpoint <= limit ? std::max(latest, checkpoint) : latest;
  }
  return latest;
}

}  // namespace

uint64_t common_prefix(const Tokens& one, const Tokens& other) {
  return std::ranges::mismatch(one, other).in1 - one.begin();
}

bool is_worth_moving(uint64_t gained_tokens, uint64_t moved_tokens) {
  return gained_tokens > 0 && gained_tokens * kTokensMovedPerTokenComputed >= moved_tokens;
}

SlotContent SlotContent::unknown(std::string salt) {
  return {.length = 1, .salt = std::move(salt), .is_literal = false, .storable_tokens = 0};
}

uint64_t SlotContent::shared_with(const Query& query, const Examined& cache) const {
  if (tokens.empty() || salt != query.prompt.salt || scales != cache.scales_of(query.lora)) {
    return 0;
  }
  const uint64_t common = common_prefix(tokens, query.tokens());
  return common == tokens.size() ? std::min(length, query.prompt.length()) : common;
}

bool SlotContent::is_safe_for(const Query& query, const Examined& cache) const {
  if (length == 0) {
    return true;
  }
  if (salt != query.prompt.salt || (!cache.loras.empty() && scales != cache.scales_of(query.lora))) {
    return false;
  }
  const uint64_t shared = shared_with(query, cache);
  const bool may_repeat =
      query.tokens().empty() || tokens.empty() || (shared == length && shared == query.prompt.length());
  const bool may_cut_window =
      restored_tokens > 0 &&
      (query.is_guess || std::min(shared + 1, query.prompt.length()) <= restored_tokens);
  return !(cache.behaviour.aborts_on_repeat && may_repeat) &&
         !(cache.behaviour.may_cut_windows && may_cut_window);
}

uint64_t SlotContent::usable_for(const Query& query, const Examined& cache) const {
  if (query.tokens().empty() || !is_safe_for(query, cache)) {
    return 0;
  }
  // The last token is always computed.
  const uint64_t shared = std::min(shared_with(query, cache), query.prompt.length() - 1);
  const bool can_be_cut =
      !cache.translator.needs_checkpoints() || cache.behaviour.cuts_windows || !is_literal;
  return can_be_cut || shared == length ? shared : latest_checkpoint(*this, shared);
}

bool SlotContent::is_continued_by(uint64_t shared_tokens) const {
  return shared_tokens > 0 && shared_tokens + kMaxDroppedTokens >= prompt_tokens &&
         2 * shared_tokens >= length;
}

}  // namespace statecache::proxy
