#include "llama/proxy/shared_slots.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "util/try.h"

namespace statecache::proxy {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{10};

}  // namespace

Status SharedSlots::offer(SlotSaver& saver) {
  if (claims_.empty()) {
    return {};
  }
  const Query unknown_prompt{.prompt = Prompt(Tokens()), .is_guess = true};
  for (const auto& claim : claims_) {
    saver.save_before_loss(*claim);
    if (!job_.query().prompt.salt.empty() ||
        !claim->content().is_safe_for(unknown_prompt, *claim->admission.cache)) {
      SC_TRY(saver.erase(*claim));
    }
    claim->expect_back_within({});
  }
  if (Result<Json::array_t> tasks = claims_.front()->server.latest_tasks()) {
    earlier_tasks_ = *std::move(tasks);
  }
  was_offered_ = true;
  const Admission& admission = claims_.front()->admission;
  makes_copies_ =
      !admission.cache->behaviour.shares_cells && (job_.completions() > 1 || job_.api() == Api::Unknown);
  if (makes_copies_) {
    unplaced_copies_ = admission.copies;
    ++unplaced_copies_->begun;
  }
  if (wanted_ <= claims_.size() && !earlier_tasks_.empty()) {
    watcher_ = std::jthread([this](const std::stop_token& stop) {
      std::mutex mutex;
      std::unique_lock lock(mutex);
      while (!stop.stop_requested()) {
        if (release_unused(wanted_)) {
          note_copies_placed();
          return;
        }
        std::condition_variable_any().wait_for(lock, stop, kWatchInterval, [] { return false; });
      }
    });
  }
  return {};
}

void SharedSlots::note_copies_placed() {
  if (const std::shared_ptr<SlotCopies> copies = std::exchange(unplaced_copies_, nullptr)) {
    ++copies->placed;
  }
}

bool SharedSlots::release_unused(size_t least_used) {
  const Result<Json::array_t> tasks = claims_.front()->server.latest_tasks();
  if (!tasks || tasks->size() != earlier_tasks_.size()) {
    return false;
  }
  const auto is_unused = [&](const auto& claim) {
    return claim->slot < tasks->size() && (*tasks)[claim->slot] == earlier_tasks_[claim->slot];
  };
  if (claims_.size() - std::ranges::count_if(claims_, is_unused) < least_used) {
    return false;
  }
  std::erase_if(claims_, is_unused);
  are_all_used_ = true;
  return true;
}

SharedSlots::~SharedSlots() {
  if (!was_offered_) {
    return;
  }
  watcher_ = {};
  if (makes_copies_) {
    // Any batch makes the server move the bytes.
    const Pool::Claim& claim = *claims_.front();
    (void)claim.server.prefill(claim.slot, Tokens{0}, {{"cache_prompt", false}});
    note_copies_placed();
  }
  if (!are_all_used_) {
    release_unused(0);
  }
  for (const auto& claim : claims_) {
    claim->set_content(SlotContent::unknown(job_.query().prompt.salt));
  }
}

}  // namespace statecache::proxy
