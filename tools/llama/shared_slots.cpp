#include "llama/shared_slots.h"

#include <algorithm>

#include "util/try.h"

namespace statecache::proxy {
namespace {

constexpr std::chrono::milliseconds kPollInterval{5};

}  // namespace

Status SharedSlots::offer(SlotSaver& saver) {
  const Query unknown_prompt{.prompt = Prompt(Tokens()), .is_guess = true};
  for (const auto& claim : claims_) {
    saver.save_before_loss(*claim);
    if (!job_.query().prompt.salt.empty() || !claim->content().is_safe_for(unknown_prompt, *claim->admission.cache)) {
      SC_TRY(saver.erase(*claim));
    }
    claim->expect_back_within({});
  }
  if (Result<Json::array_t> tasks = claims_.empty() ? Json::array_t() : claims_.front()->server.latest_tasks()) {
    earlier_tasks_ = *std::move(tasks);
  }
  if (wanted_ < claims_.size() && !earlier_tasks_.empty()) {
    watcher_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested() && !release_unused(wanted_)) {
        std::this_thread::sleep_for(kPollInterval);
      }
    });
  }
  return {};
}

bool SharedSlots::release_unused(size_t least_used) {
  const Result<Json::array_t> tasks = claims_.front()->server.latest_tasks();
  if (!tasks || tasks->size() != earlier_tasks_.size()) {
    return true;
  }
  const auto is_unused = [&](const auto& claim) {
    return claim->slot < tasks->size() && (*tasks)[claim->slot] == earlier_tasks_[claim->slot];
  };
  if (claims_.size() - std::ranges::count_if(claims_, is_unused) < least_used) {
    return false;
  }
  std::erase_if(claims_, is_unused);
  return true;
}

SharedSlots::~SharedSlots() {
  watcher_ = {};
  if (!claims_.empty()) {
    release_unused(0);
  }
  for (const auto& claim : claims_) {
    claim->set_content(SlotContent::unknown(*claim->admission.cache, job_.query().prompt.salt));
  }
}

}  // namespace statecache::proxy
