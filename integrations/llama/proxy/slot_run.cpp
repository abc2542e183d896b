#include "llama/proxy/slot_run.h"

#include <algorithm>
#include <random>

#include "util/try.h"

namespace statecache::proxy {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kCheckpointLag = 4;    // the server makes a checkpoint this far before a prompt's end
constexpr uint64_t kMinGainTokens = 16;   // of a restore or a checkpoint
constexpr uint64_t kMinTimedTokens = 32;  // fewer say more about a batch's overhead
constexpr auto kEndingTime = 250ms;       // from a reply's last figures to the release of its slot
constexpr auto kCancelTime = 1200ms;
constexpr auto kLongestAbandonedWork = 1h;
constexpr auto kPollInterval = 20ms;

bool is_lossy(const Manifest& manifest) {
  return std::ranges::any_of(manifest.tensors(),
                             [](const TensorSpec& spec) { return spec.storage.type.has_value(); });
}

uint64_t new_request_number() {
  static std::atomic<uint64_t> next = [] {
    std::random_device device;
    return std::uniform_int_distribution<uint64_t>(1, INT64_MAX)(device);
  }();
  return next++;
}

Tokens start_of(const Tokens& tokens, uint64_t count) {
  return {tokens.begin(), tokens.begin() + static_cast<ptrdiff_t>(count)};
}

}  // namespace

SlotRun::SlotRun(Pool::Claim& claim, const Job& job, Pool& pool, SlotSaver& saver, DaemonLink& daemon,
                 Counters& counters)
    : claim_(claim),
      job_(job),
      query_(job.query()),
      cache_(*claim.admission.cache),
      pool_(pool),
      saver_(saver),
      daemon_(daemon),
      counters_(counters),
      request_number_(new_request_number()) {}

uint64_t SlotRun::usable_in_slot() const {
  return job_.reuses(cache_) ? claim_.content().usable_for(query_, cache_) : 0;
}

Json SlotRun::lora_field() const {
  return query_.lora.is_null() ? Json::object() : Json{{"lora", query_.lora}};
}

void SlotRun::make_room() {
  const ReplicaStatus replica = pool_.status(claim_.replica);
  const uint64_t others = replica.held_tokens - claim_.content().length;
  const bool lacks_room =
      cache_.behaviour.shares_cells && others + query_.prompt.length() >= cache_.facts.slot_tokens;
  // Beside other requests, each call would wait for a batch. The saver gets to those slots later.
  if (lacks_room || (cache_.behaviour.clears_idle_slots && cache_.behaviour.attends_to_idle_cells &&
                     replica.busy_slots == 1)) {
    saver_.clear_idle_slots(claim_.replica, [](const Pool::IdleSlot&) { return true; });
  }
}

Status SlotRun::fill() {
  make_room();
  const SlotContent& held = claim_.content();
  is_next_turn_ = held.is_continued_by(held.shared_with(query_, cache_));
  // As in the bare server, content that loses more than half is kept elsewhere first.
  if (2 * usable_in_slot() < held.length || (!is_next_turn_ && saver_.is_cheap(held))) {
    saver_.save_before_loss(claim_);
  }
  // What an earlier request has left is stored on that one's terms.
  if (held.terms.may_store != job_.terms()->may_store ||
      held.terms.time_to_live != job_.terms()->time_to_live) {
    saver_.save_before_loss(claim_);
  }
  if (job_.reuses(cache_) && !query_.tokens().empty()) {
    if (const Status restored = restore_best(); !restored) {
      daemon_.report("a restore", restored.error());
    }
  }
  // A few shared tokens aren't worth having rows that can't be stored.
  const bool would_spoil = held.storable_tokens < held.length && !job_.named_slot() &&
                           !query_.tokens().empty() && !job_.shifts_chunks(cache_) &&
                           !is_worth_moving(usable_in_slot(), query_.prompt.length());
  if (!held.is_safe_for(query_, cache_) || would_spoil) {
    SC_TRY(saver_.erase(claim_));
  }
  return {};
}

Status SlotRun::restore_best() {
  std::optional<Hit> hit = job_.bypass() && job_.bypass() != Bypass::Media
                               ? std::nullopt
                               : daemon_.look_up(claim_.replica, cache_, query_, request_number_);
  match_ = hit ? hit->match() : Match{};
  const uint64_t in_daemon = cache_.behaviour.may_cut_windows && query_.is_guess ? 0 : match_.tokens;
  const RamCache::Found found = claim_.admission.ram_cache->find(query_, cache_);
  const auto gain = [](uint64_t tokens, uint64_t held) { return tokens - std::min(tokens, held); };
  // The RAM cache's file is ready, exact, and has the server's checkpoints.
  const bool is_from_daemon = is_worth_moving(gain(in_daemon, found.usable_tokens), in_daemon);
  const auto beats_slot = [&] {
    const uint64_t gained = gain(is_from_daemon ? in_daemon : found.usable_tokens, usable_in_slot());
    // The few tokens that every chat starts with aren't worth a wait for the server's batch.
    return gained >= std::min(kMinGainTokens, query_.prompt.length() / 2) &&
           is_worth_moving(gained, is_from_daemon || !found.saved ? in_daemon : found.saved->content.length);
  };
  if (!beats_slot()) {
    return {};
  }
  // Only a save tells all of the slot's checkpoints, and one of them may do better.
  if (!is_next_turn_ || claim_.content().shared_with(query_, cache_) > usable_in_slot()) {
    saver_.save_before_loss(claim_);
  }
  if (!beats_slot()) {
    return {};
  }
  if (is_from_daemon) {
    own_tokens_ = std::max(usable_in_slot(), found.usable_tokens);
    const Clock::time_point started = Clock::now();
    Status restored = restore_from_daemon(*hit);
    restore_time_ = Clock::now() - started;
    return restored;
  }
  claim_.admission.ram_cache->note_use(found.saved);
  SC_TRY(restore(*found.saved));
  is_next_turn_ = found.saved->content.is_continued_by(found.saved->content.shared_with(query_, cache_));
  ++counters_.ram_restores;
  return {};
}

Status SlotRun::restore_from_daemon(const Hit& hit) {
  const uint64_t tokens = hit.tokens();
  match_.tokens = 0;  // unless it can be read, the prompt must be stored again
  match_.reason = StopReason::Damaged;
  SC_ASSIGN(const std::shared_ptr<SlotFile> file, daemon_.spare_file().take(claim_.server.slot_directory()));
  SC_TRY(daemon_.read(hit, cache_, query_, *file));
  match_ = hit.match();
  SC_TRY(restore({{.tokens = start_of(query_.tokens(), tokens),
                   .length = tokens,
                   .salt = query_.prompt.salt,
                   .scales = cache_.scales_of(query_.lora),
                   .lossy_tokens = is_lossy(cache_.translator.manifest()) ? tokens : 0,
                   .restored_tokens = tokens},
                  file}));
  daemon_.spare_file().give_back(file);
  restored_tokens_ = tokens;
  ++counters_.restores;
  counters_.restored_tokens += tokens;
  return {};
}

Status SlotRun::restore(const SavedSlot& saved) {
  const Behaviour& behaviour = cache_.behaviour;
  // A restore tells the slot nothing of LoRA scales, and on older builds it leaves the checkpoints of another
  // conversation. A prompt of one token sets both right.
  const bool needs_reset = (!cache_.loras.empty() && claim_.content().scales != saved.content.scales) ||
                           (behaviour.keeps_checkpoints && !behaviour.saves_checkpoints);
  claim_.set_content(SlotContent::unusable());
  if (needs_reset) {
    Json fields = lora_field();
    fields["cache_prompt"] = false;
    SC_TRY(claim_.server.prefill(claim_.slot, std::span(query_.tokens()).first(1), fields));
  }
  const uint64_t placed_copies = claim_.admission.copies->placed;
  SC_TRY(claim_.server.restore(claim_.slot, *saved.file));
  if (claim_.admission.copies->begun != placed_copies) {
    return Error{ErrorCode::Busy, "a request for several completions may have overwritten it"};
  }
  claim_.set_content(saved.content);
  return {};
}

Status SlotRun::prefill(const std::function<Result<Prefilled>()>& call) {
  const SlotContent before = claim_.content();
  claim_.set_content(SlotContent::unusable());
  claim_.expect_back_within(0s);
  is_alone_ &= pool_.status(claim_.replica).busy_slots == 1;
  const Clock::time_point started = Clock::now();
  SC_ASSIGN(const Prefilled done, call());
  own_prefill_ = own_prefill_.value_or(OwnPrefill{done.reused_tokens});
  own_prefill_->time += Clock::now() - started;
  SlotContent content =
      after(before, std::clamp<uint64_t>(done.tokens, 1, query_.prompt.length()), done.reused_tokens);
  content.unsaved_work += Clock::now() - started;
  claim_.set_content(std::move(content));
  return {};
}

Status SlotRun::make_checkpoints(uint64_t dropped_tokens, int caller_fd) {
  const bool is_by_server = cache_.behaviour.saves_checkpoints;
  if (job_.bypass() || !job_.terms()->may_store || job_.shifts_chunks(cache_) ||
      (!daemon_.is_up() && !claim_.admission.ram_cache->is_on())) {
    return {};
  }
  const uint64_t length = query_.prompt.length();
  const uint64_t lag = is_by_server ? kCheckpointLag : 0;
  // The request itself must compute a token.
  const uint64_t turn_end = length - std::min(length, std::max({dropped_tokens, lag, uint64_t{1}}));
  const uint64_t reusable = std::max(usable_in_slot(), match_.tokens);
  const bool is_fork = !is_next_turn_ && match_.matched_tokens >= reusable + kMinGainTokens;
  for (const uint64_t checkpoint : {is_fork ? std::min(match_.matched_tokens, turn_end) : 0, turn_end}) {
    if (checkpoint > std::max(usable_in_slot(), match_.tokens) && checkpoint + lag < length) {
      // As a chat, it keeps the server's checkpoints at the messages, and the request makes one where it goes
      // on.
      const bool is_chat = is_by_server && checkpoint == turn_end && dropped_tokens > 0;
      const auto tokens = std::span(query_.tokens()).first(checkpoint + lag);
      SC_TRY(prefill([&] {
        return is_chat ? claim_.server.prefill_chat(claim_.slot, job_.fields(), caller_fd)
                       : claim_.server.prefill(claim_.slot, tokens, lora_field(), caller_fd);
      }));
      if (!is_by_server) {
        saver_.save(claim_);
      }
    }
  }
  return {};
}

// What the slot holds once the server has brought it to the prompt's first tokens.
SlotContent SlotRun::after(const SlotContent& before, uint64_t tokens, std::optional<uint64_t> reused) const {
  const uint64_t kept = std::min(reused.value_or(UINT64_MAX), before.length);
  const uint64_t trusted =
      job_.shifts_chunks(cache_)
          ? std::min(before.storable_tokens, common_prefix(before.tokens, query_.tokens()))
          : before.storable_tokens;
  // A dense model's lookup stops one token short of what the daemon may have.
  const bool is_all_stored = match_.reason == StopReason::Complete && !cache_.translator.needs_checkpoints();
  SlotContent content{.tokens = start_of(query_.tokens(), tokens),
                      .length = tokens,
                      .prompt_tokens = query_.prompt.length(),
                      .salt = query_.prompt.salt,
                      .scales = cache_.scales_of(query_.lora),
                      .is_literal = job_.bypass() != Bypass::Media,
                      .terms = *job_.terms(),
                      .is_withheld = job_.bypass().has_value(),
                      .storable_tokens = kept <= trusted ? UINT64_MAX : trusted,
                      .lossy_tokens = std::min(before.lossy_tokens, kept),
                      .restored_tokens = std::min(before.restored_tokens, kept),
                      .stored_tokens = is_all_stored ? match_.matched_tokens : match_.tokens,
                      .is_saved = false,
                      .unsaved_work = before.unsaved_work};
  const uint64_t shared = before.shared_with(query_, cache_);
  std::ranges::copy_if(before.checkpoints, std::back_inserter(content.checkpoints),
                       [&](uint64_t checkpoint) { return checkpoint <= std::min(kept, shared); });
  if (cache_.behaviour.keeps_checkpoints && job_.api() != Api::Infill && tokens >= kept + kCheckpointLag) {
    content.checkpoints.push_back(tokens - kCheckpointLag);
  }
  if (cache_.behaviour.saves_checkpoints && own_prefill_ && kept == before.length) {
    content.checkpoints.push_back(kept);
  }
  // The checkpoints make a file larger than the state.
  const uint64_t state_bytes = tokens == 0 ? 0 : cache_.translator.state_bytes(tokens);
  content.file_bytes = std::max(state_bytes, is_next_turn_ ? before.file_bytes : 0);
  return content;
}

SlotContent SlotRun::after_reply(const Usage& usage) const {
  // After its own prefill the slot has nothing that the request doesn't reuse.
  SlotContent content = after(before_, query_.prompt.length(), own_prefill_ ? before_.length : usage.reused);
  const uint64_t prompt_tokens = std::max<uint64_t>(usage.prompt.value_or(query_.prompt.length()), 1);
  content.is_literal &= prompt_tokens == query_.prompt.length();
  // A request that was cut off before the server began has left the slot as it was.
  content.terms.may_store &= before_.terms.may_store || usage.reused.has_value();
  // The last token that was generated was never fed. With several completions, the count is of them all.
  const uint64_t generated = job_.completions() > 1 ? 1 : std::max<uint64_t>(usage.generated.value_or(1), 1);
  content.length = prompt_tokens + generated - 1;
  if (cache_.behaviour.may_shift_context &&
      (!usage.generated || job_.completions() > 1 || content.length + 2 >= cache_.facts.slot_tokens)) {
    content.storable_tokens = 0;
  }
  content.length = std::min(content.length, cache_.facts.slot_tokens);
  const auto sharers = static_cast<int64_t>(std::max<size_t>(pool_.status(claim_.replica).busy_slots, 1));
  content.unsaved_work += (Clock::now() - started_) / sharers;
  return content;
}

void SlotRun::start() {
  before_ = claim_.content();
  started_ = Clock::now();
  is_alone_ &= pool_.status(claim_.replica).busy_slots == 1;
  claim_.expect_back_within(0s);
}

// The client may send its next request before this thread has released the slot. One that asks for figures
// with every token makes this come early, which costs others a short wait.
void SlotRun::note_reply_ends(const Usage& usage) {
  if (usage.generated && !std::exchange(is_ending_, true)) {
    claim_.set_content(after_reply(usage));
    claim_.expect_back_within(kEndingTime);
  }
}

// It notices that the client has left at a stream's next write, or else after a second in which it has
// answered no call, such as ours. It goes on with a stream that can be resumed.
void SlotRun::wait_for_server() {
  claim_.set_content(after_reply({}));
  claim_.expect_back_within(kEndingTime + kCancelTime);
  const Clock::time_point left = Clock::now();
  while (Clock::now() < left + kLongestAbandonedWork && claim_.server.is_working(claim_.slot)) {
    std::this_thread::sleep_for(Clock::now() < left + kEndingTime / 2 ? kPollInterval : kCancelTime);
  }
}

void SlotRun::send_outcome(const Usage& usage) {
  if (std::exchange(has_sent_outcome_, true)) {
    return;
  }
  // A reply that was cut off has no figures, so the proxy's own stand in.
  const uint64_t usable = job_.reuses(cache_) ? before_.usable_for(query_, cache_) : 0;
  const uint64_t expected = own_prefill_ ? own_prefill_->reused_tokens : usable;
  const uint64_t prompt_tokens = usage.prompt.value_or(query_.prompt.length());
  const uint64_t reused = std::min(usage.reused.value_or(expected), prompt_tokens);
  const uint64_t used = std::min(reused, restored_tokens_);
  const uint64_t restored = used - std::min(used, own_tokens_);
  Outcome outcome{.request = request_number_,
                  .prompt_tokens = prompt_tokens,
                  .engine_cached_tokens = reused - restored,
                  .restored_tokens = restored,
                  .restore_seconds = restore_time_.count()};
  // The time for media is mostly their encoder's.
  if (is_alone_ && job_.bypass() != Bypass::Media && usage.prefill_seconds > 0 &&
      prompt_tokens - reused >= kMinTimedTokens) {
    outcome.prefill_tokens = prompt_tokens - reused;
    outcome.prefill_seconds = usage.prefill_seconds;
  }
  daemon_.send_outcome(claim_.replica, cache_, outcome);
}

void SlotRun::finish(const Usage& usage, bool was_refused) {
  if (was_refused && before_.length > 0) {
    return;
  }
  if (was_refused || query_.tokens().empty()) {
    SlotContent content = SlotContent::unknown(query_.prompt.salt);
    content.scales = was_refused ? std::nullopt : std::optional(cache_.scales_of(query_.lora));
    content.restored_tokens = before_.restored_tokens;
    claim_.set_content(std::move(content));
    return;
  }
  claim_.set_content(after_reply(usage));
  const Behaviour& behaviour = cache_.behaviour;
  // There the next request fares badly unless the proxy knows the slot's exact tokens.
  const bool needs_tokens = behaviour.aborts_on_repeat &&
                            (!behaviour.keeps_checkpoints || !usage.generated || job_.completions() > 1);
  if (needs_tokens) {
    saver_.save(claim_);
  } else if (saver_.is_cheap(claim_.content())) {
    saver_.save_for_daemon(claim_);
  }
}

}  // namespace statecache::proxy
