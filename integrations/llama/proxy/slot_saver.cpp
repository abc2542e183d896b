#include "llama/proxy/slot_saver.h"

#include <algorithm>

#include "util/try.h"

namespace statecache::proxy {
namespace {

using namespace std::chrono_literals;

constexpr int kWorkPerCheapSave = 50;
// An agent's next request follows at once, and mustn't meet a save.
constexpr auto kLeastIdleTime = 250ms;
constexpr int kIdleTimePerSave = 4;
constexpr auto kRoundTripTime = 1ms;
constexpr uint64_t kLeastMeasuredBytes = 4 << 20;
constexpr auto kPassedOverTime = 1s;
constexpr auto kLongPassedOverTime = 30s;
constexpr auto kLongestAwaitedSave = 30s;

// The lengths at which the daemon may have the file's state.
std::vector<uint64_t> storable_lengths(const SlotContent& content, const Examined& cache,
                                       std::vector<uint64_t> lengths) {
  if (!cache.translator.needs_checkpoints()) {
    lengths.back() = std::min(lengths.back(), content.storable_tokens);
  }
  std::erase_if(lengths, [&](uint64_t length) { return length == 0 || length > content.storable_tokens; });
  return lengths;
}

}  // namespace

// The put costs the machine about as much again as the file.
Clock::duration SlotSaver::time_to_save(const SlotContent& content) const {
  const double ns = 2 * save_ns_per_byte_ * static_cast<double>(content.file_bytes);
  return kRoundTripTime + std::chrono::nanoseconds(static_cast<int64_t>(ns));
}

bool SlotSaver::is_cheap(const SlotContent& content) const {
  return content.unsaved_work >= kWorkPerCheapSave * time_to_save(content);
}

bool SlotSaver::is_of_use_to_daemon(const Pool::Claim& claim) const {
  const SlotContent& content = claim.content();
  const uint64_t storable = std::min(content.length, content.storable_tokens);
  const uint64_t gain = storable - std::min(storable, content.stored_tokens);
  // Without a checkpoint here, the next turn would start from an earlier turn's.
  const bool is_worth_it = claim.admission.cache->translator.needs_checkpoints()
                               ? gain > 0
                               : is_worth_moving(gain, content.length);
  return content.is_literal && !content.is_withheld && content.terms.may_store && is_worth_it;
}

void SlotSaver::save_before_loss(Pool::Claim& claim) {
  const SlotContent& content = claim.content();
  if (!content.is_saved && content.terms.may_store && claim.admission.ram_cache->is_on() &&
      !content.tokens.empty()) {
    save(claim);
  } else {
    save_for_daemon(claim);
  }
}

void SlotSaver::save_for_daemon(Pool::Claim& claim) {
  if (claim.content().is_saved || claim.content().was_offered) {
    return;
  }
  const bool is_of_use = is_of_use_to_daemon(claim);
  if (is_of_use && daemon_.is_up()) {
    save(claim);
    return;
  }
  ++(is_of_use ? counters_.failed_saves : counters_.skipped_saves);
  SlotContent content = claim.content();
  content.was_offered = true;
  claim.set_content(std::move(content));
}

void SlotSaver::save(Pool::Claim& claim) {
  claim.expect_back_within(kLongestAwaitedSave);
  if (const Status saved = try_save(claim); !saved) {
    ++counters_.failed_saves;
    daemon_.report("a save", saved.error());
  }
}

Status SlotSaver::try_save(Pool::Claim& claim) {
  const Examined& cache = *claim.admission.cache;
  SlotContent content = claim.content();
  content.is_saved = true;  // a save that failed isn't tried again
  content.unsaved_work = {};
  claim.set_content(content);
  const Clock::time_point started = Clock::now();
  SC_ASSIGN(const std::shared_ptr<const SlotFile> file, claim.server.save(claim.slot));
  if (!file) {
    claim.set_content({.scales = content.scales});  // the server needed the room
    return {};
  }
  // Beside other requests, the time is mostly that of their batch.
  if (const uint64_t bytes = file->content().size();
      bytes >= kLeastMeasuredBytes && pool_.status(claim.replica).busy_slots == 1) {
    const std::chrono::duration<double, std::nano> time = Clock::now() - started;
    save_ns_per_byte_ = (save_ns_per_byte_ + time.count() / static_cast<double>(bytes)) / 2;
  }
  SC_TRY(cache.check_unchanged(claim.server));

  Result<llama::Outline> outline =
      content.is_literal ? cache.translator.outline(file->content()) : llama::Outline();
  // The file's own tokens are the key. They must be the ones that the proxy expects, or it can't vouch for
  // them.
  content.is_literal = outline && !outline->tokens.empty() &&
                       common_prefix(outline->tokens, content.tokens) ==
                           std::min(outline->tokens.size(), content.tokens.size());
  if (content.is_literal) {
    content.tokens = std::move(outline->tokens);
    content.length = content.tokens.size();
    content.checkpoints = std::move(outline->checkpoints);
  }
  content.file_bytes = file->content().size();
  claim.set_content(content);
  if (!content.terms.may_store) {
    return {};  // the file was only needed for its tokens
  }

  content.restored_tokens = content.length;
  claim.admission.ram_cache->add({content, file});
  if (!outline) {
    return outline.error();
  }
  if (!content.is_literal || content.is_withheld) {
    ++counters_.saves;
  } else if (daemon_.is_up()) {
    daemon_.put(claim.replica, claim.admission.cache, {content, file},
                storable_lengths(content, cache, outline->lengths));
  } else {
    ++counters_.failed_saves;
  }
  return {};
}

Status SlotSaver::erase(Pool::Claim& claim) {
  SC_TRY(claim.server.erase(claim.slot));
  claim.set_content({.scales = claim.content().scales});
  return {};
}

void SlotSaver::clear_idle_slots(size_t replica, const Pool::IdleFilter& is_wanted) {
  for (auto& claim : pool_.claim_idle(replica, is_wanted)) {
    save_before_loss(*claim);
    (void)erase(*claim);
    claim.reset();
  }
}

void SlotSaver::tend(size_t replica) {
  const std::shared_ptr<const Examined> cache = pool_.status(replica).admission.cache;
  if (!cache) {
    return;
  }
  daemon_.watch(cache);
  clear_idle_slots(replica, [&](const Pool::IdleSlot& slot) {
    return cache->behaviour.clears_idle_slots && slot.is_passed_over &&
           slot.idle_time > (cache->behaviour.attends_to_idle_cells ? kPassedOverTime : kLongPassedOverTime);
  });
  const auto is_due = [&](const Pool::IdleSlot& slot) {
    return !slot.content.is_saved && !slot.content.was_offered &&
           slot.replica_idle_time > kLeastIdleTime + kIdleTimePerSave * time_to_save(slot.content);
  };
  for (auto& claim : pool_.claim_idle(replica, is_due)) {
    save_for_daemon(*claim);
    claim.reset();
  }
}

void SlotSaver::save_all(size_t replica) {
  for (auto& claim :
       pool_.claim_idle(replica, [](const Pool::IdleSlot& slot) { return !slot.content.is_saved; })) {
    save_for_daemon(*claim);
    claim.reset();
  }
}

}  // namespace statecache::proxy
