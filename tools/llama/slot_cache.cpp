#include "llama/slot_cache.h"

#include <nlohmann/json.hpp>

#include "util/fail.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::proxy {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kRestTime = 10s;  // after a timeout, and between two warnings
constexpr uint64_t kSlowestReadBytesPerMs = 50'000;
constexpr uint32_t kReadThreads = 2;
constexpr uint64_t kMinCheckpointGainTokens = 16;
// A save or a restore moves the whole sequence and stalls every slot, at about this fraction of a prefill.
constexpr uint64_t kTokensMovedPerTokenComputed = 64;

bool is_worth_moving(uint64_t tokens, uint64_t held_tokens) {
  return tokens > held_tokens && (tokens - held_tokens) * kTokensMovedPerTokenComputed >= tokens;
}

bool is_lossy(const Manifest& manifest) {
  return std::ranges::any_of(manifest.tensors(),
                             [](const TensorSpec& spec) { return spec.storage.type.has_value(); });
}

Prompt start_of(const Prompt& prompt, uint64_t tokens) {
  Prompt start = prompt;
  start.tokens.front().resize(tokens);
  return start;
}

}  // namespace

void SlotCache::report(std::string_view action, const Error& error) {
  const Clock::time_point now = Clock::now();
  if (error.code == ErrorCode::DeadlineExceeded) {
    resting_until_ = now + kRestTime;
  }
  if (now >= quiet_until_.load()) {
    quiet_until_ = now + kRestTime;
    log::warning("{} failed: {}", action, error.message);
  }
}

std::optional<Hit> SlotCache::look_up(const Manifest& manifest, const Prompt& prompt) {
  if (Clock::now() < resting_until_.load()) {
    return std::nullopt;
  }
  Result<Hit> hit = client_.lookup(manifest, prompt, {.max_tokens = prompt.length() - 1});
  if (!hit) {
    report("a lookup", hit.error());
    return std::nullopt;
  }
  return *std::move(hit);
}

Status SlotCache::restore(Pool::Claim& claim, const Hit& hit, const Prompt& prompt) {
  const llama::Translator& translator = claim.cache->translator;
  SlotFile file(claim.server.slot_directory());
  SC_ASSIGN(const auto state, file.create(translator.state_bytes(hit.tokens())));
  const auto timeout = lookup_timeout_ + std::chrono::milliseconds(state.size() / kSlowestReadBytesPerMs);
  SC_TRY(translator.join(hit, prompt, state, kReadThreads, timeout));
  claim.content = {};
  SC_TRY(claim.server.restore(*claim.slot, file, hit.tokens()));
  claim.content = {true, start_of(prompt, hit.tokens()), is_lossy(translator.manifest()) ? hit.tokens() : 0};
  ++restores_;
  restored_tokens_ += hit.tokens();
  return {};
}

Result<Prepared> SlotCache::prepare(Pool::Claim& claim, const Prompt& prompt, int caller_fd) {
  const llama::Translator& translator = claim.cache->translator;
  const bool needs_checkpoints = translator.needs_checkpoints();
  const std::span<const uint32_t> tokens = prompt.tokens.front();
  const uint32_t slot = *claim.slot;
  if (!claim.content.is_known && !claim.cache->facts.loras.empty()) {
    // A slot that last ran with other LoRA scales drops what it holds when its next request starts.
    SC_TRY(claim.server.erase(slot));
    SC_TRY(claim.server.prefill(slot, tokens.first(1)));
  }

  std::optional<Hit> hit = look_up(translator.manifest(), prompt);
  Prepared prepared{.has_daemon = hit.has_value()};
  const Match match = hit ? hit->match() : Match{};
  prepared.stored_tokens =
      needs_checkpoints || match.reason != StopReason::Complete ? match.tokens : match.matched_tokens;
  if (is_worth_moving(match.tokens, claim.content.usable_for(prompt, needs_checkpoints))) {
    if (const Status restored = restore(claim, *hit, prompt)) {
      prepared.restored_tokens = match.tokens;
    } else {
      report("a restore", restored.error());
      prepared.stored_tokens = 0;
    }
  }
  hit.reset();

  uint64_t held = claim.content.usable_for(prompt, needs_checkpoints);
  claim.content.lossy_tokens = std::min(claim.content.lossy_tokens, held);
  claim.content.is_known = false;  // until finish() has seen what became of it
  if (held == 0) {
    SC_TRY(claim.server.erase(slot));
  }
  if (!needs_checkpoints || !prepared.has_daemon) {
    return prepared;
  }
  // Where the prompt left a known prefix, and its end but for the token that the request itself must compute.
  const uint64_t fork =
      match.matched_tokens >= match.tokens + kMinCheckpointGainTokens ? match.matched_tokens : 0;
  for (const uint64_t checkpoint : {std::min(fork, tokens.size() - 1), tokens.size() - 1}) {
    if (checkpoint > std::max(held, prepared.stored_tokens)) {
      SC_TRY(claim.server.prefill(slot, tokens.first(checkpoint), caller_fd));
      held = checkpoint;
      if (const Status saved = save(claim, prompt, true); !saved) {
        report("a save", saved.error());
      }
      claim.content.is_known = false;
    }
  }
  return prepared;
}

Status SlotCache::save(Pool::Claim& claim, const Prompt& prompt, bool has_daemon) {
  const llama::Translator& translator = claim.cache->translator;
  ++failed_saves_;  // until it has succeeded
  SlotFile file(claim.server.slot_directory());
  SC_ASSIGN(const auto state, claim.server.save(*claim.slot, file));
  SC_ASSIGN(const llama::Sequence sequence, translator.split(state));
  // The file's own tokens are the key. If they aren't ours, someone else has used the slot.
  const auto [in_file, in_prompt] = std::ranges::mismatch(sequence.tokens, prompt.tokens.front());
  if (in_file != sequence.tokens.end() && in_prompt != prompt.tokens.front().end()) {
    return util::fail(ErrorCode::Busy, "slot {} holds another prompt", *claim.slot);
  }
  SC_TRY(claim.cache->check_unchanged(claim.server));
  Prompt saved(sequence.tokens);
  saved.salt = prompt.salt;
  const uint64_t lossy_tokens = std::min(claim.content.lossy_tokens, sequence.length);
  claim.content = {true, saved, lossy_tokens};
  --failed_saves_;
  ++saves_;
  if (!has_daemon) {
    return {};
  }

  SC_ASSIGN(const Match match, client_.probe(translator.manifest(), saved));
  if (match.tokens == sequence.length) {
    return {};
  }
  const CaptureOptions options{std::max(match.tokens, lossy_tokens)};
  SC_ASSIGN(Capture capture, queue_.open(translator.manifest(), {1, sequence.length, 1}, options));
  SC_TRY(capture.step(sequence.length, sequence.sources));
  SC_TRY(capture.commit(saved));
  return {};
}

void SlotCache::finish(Pool::Claim& claim, const Prompt& prompt, const Prepared& prepared,
                       std::optional<uint64_t> generated) {
  const Examined& cache = *claim.cache;
  // The last token that was generated was never fed.
  const uint64_t tokens = prompt.length() + std::max<uint64_t>(generated.value_or(1), 1) - 1;
  // After a shift, the rows aren't those of the tokens that are left.
  if (cache.may_shift_context && (!generated || tokens + 2 >= cache.facts.slot_tokens)) {
    ++skipped_saves_;
    (void)claim.server.erase(*claim.slot);
    return;
  }
  // Other models' slots are of use only if we know their exact tokens, which only a save tells.
  if (generated && !cache.translator.needs_checkpoints() &&
      (!prepared.has_daemon || !is_worth_moving(tokens, prepared.stored_tokens))) {
    ++skipped_saves_;
    claim.content = {true, prompt, claim.content.lossy_tokens};
    return;
  }
  if (const Status saved = save(claim, prompt, prepared.has_daemon); !saved) {
    report("a save", saved.error());
  }
}

Json SlotCache::counts() const {
  const CaptureStats puts = queue_.stats();
  return {{"saves", saves_.load()},
          {"skipped_saves", skipped_saves_.load()},
          {"failed_saves", failed_saves_.load()},
          {"restores", restores_.load()},
          {"restored_tokens", restored_tokens_.load()},
          {"refused_puts", puts.refused},
          {"stored_puts", puts.stored_puts},
          {"dropped_puts", puts.dropped_puts},
          {"failed_puts", puts.failed_puts},
          {"queued_puts", puts.queued_puts}};
}

}  // namespace statecache::proxy
