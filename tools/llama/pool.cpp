#include "llama/pool.h"

#include <algorithm>
#include <tuple>

namespace statecache::proxy {

uint64_t SlotContent::usable_for(const Prompt& next, bool needs_checkpoints) const {
  if (!is_known || prompt.length() == 0 || prompt.salt != next.salt) {
    return 0;
  }
  const Tokens& held = prompt.tokens.front();
  const uint64_t common = std::ranges::mismatch(held, next.tokens.front()).in1 - held.begin();
  // The last token is always computed. Fixed state can't go back for it, and the server aborts if it tries.
  const uint64_t usable = std::min(common, next.length() - 1);
  return needs_checkpoints && usable < held.size() ? 0 : usable;
}

// Under the pool's lock.
Pool::Claim::Claim(Pool& pool, size_t replica_number, std::optional<uint32_t> slot_number, bool alone)
    : replica(replica_number),
      slot(slot_number),
      server(pool.replicas_[replica].server),
      cache(pool.replicas_[replica].cache),
      aborts_on_repeat(pool.replicas_[replica].aborts_on_repeat),
      is_alone(alone),
      pool_(pool) {
  Replica& owner = pool.replicas_[replica];
  owner.last_use = ++pool.uses_;
  if (slot) {
    ++owner.busy_slots;
    content = std::exchange(owner.slots[*slot], {.is_busy = true, .last_use = pool.uses_}).content;
  } else {
    ++owner.guests;
    owner.has_sole_guest = is_alone;
  }
}

Pool::Claim::~Claim() {
  const std::lock_guard lock(pool_.mutex_);
  Replica& owner = pool_.replicas_[replica];
  if (slot) {
    --owner.busy_slots;
    owner.slots[*slot].is_busy = false;
    owner.slots[*slot].content = std::move(content);
  } else {
    --owner.guests;
    owner.has_sole_guest = false;
    for (Slot& each : owner.slots) {
      each.content.is_known &= !used_slots;
    }
  }
  pool_.changed_.notify_all();
}

Pool::Pool(std::vector<Server> servers) {
  for (Server& server : servers) {
    replicas_.push_back({std::move(server)});
  }
}

std::vector<ReplicaStatus> Pool::status() {
  const std::lock_guard lock(mutex_);
  std::vector<ReplicaStatus> all;
  for (const Replica& replica : replicas_) {
    all.push_back({replica.is_ready, replica.cache, replica.busy_slots + replica.guests});
  }
  return all;
}

std::optional<size_t> Pool::any_ready() {
  const std::lock_guard lock(mutex_);
  const auto best = std::ranges::min_element(replicas_, {}, [](const Replica& replica) {
    return std::tuple(!replica.is_ready, !replica.is_coming_back, !replica.cache,
                      replica.busy_slots + replica.guests);
  });
  return best->is_ready || best->is_coming_back ? std::optional<size_t>(best - replicas_.begin())
                                                : std::nullopt;
}

std::unique_ptr<Pool::Claim> Pool::try_claim(const Prompt* prompt, const NeedsReplica& needs_replica) {
  using Rank = std::tuple<int64_t, size_t, uint64_t, uint64_t>;  // the least wins
  std::optional<std::tuple<Rank, size_t, std::optional<uint32_t>, bool>> best;
  const auto consider = [&](const Rank& rank, size_t replica, std::optional<uint32_t> slot, bool alone) {
    if (!best || rank < std::get<Rank>(*best)) {
      best.emplace(rank, replica, slot, alone);
    }
  };
  for (size_t number = 0; number < replicas_.size(); ++number) {
    const Replica& replica = replicas_[number];
    if (!replica.is_ready) {
      continue;
    }
    if (prompt == nullptr || !replica.cache) {
      const bool alone = needs_replica && needs_replica(replica.aborts_on_repeat);
      if (replica.busy_slots == 0 && (alone ? replica.guests == 0 : !replica.has_sole_guest)) {
        consider({1, replica.guests, replica.last_use, 0}, number, std::nullopt, alone);
      }
      continue;
    }
    for (uint32_t index = 0; index < replica.slots.size() && replica.guests == 0; ++index) {
      if (const Slot& slot = replica.slots[index]; !slot.is_busy) {
        uint64_t usable = slot.content.usable_for(*prompt, replica.cache->translator.needs_checkpoints());
        // The few tokens that every chat starts with mustn't draw every request to one slot.
        usable = usable * 4 >= prompt->length() ? usable : 0;
        consider({-static_cast<int64_t>(usable), replica.busy_slots, replica.last_use, slot.last_use}, number,
                 index, false);
      }
    }
  }
  return best ? std::make_unique<Claim>(*this, std::get<1>(*best), std::get<2>(*best), std::get<3>(*best))
              : nullptr;
}

std::unique_ptr<Pool::Claim> Pool::claim(const Prompt* prompt, const Patience& is_patient,
                                         const NeedsReplica& needs_replica) {
  std::unique_lock lock(mutex_);
  const auto place = waiting_.insert(waiting_.end(), prompt);
  const auto can_serve = [](const Replica& replica) { return replica.is_ready || replica.is_coming_back; };
  std::unique_ptr<Claim> claim;
  while (std::ranges::any_of(replicas_, can_serve) && is_patient()) {
    if (place == waiting_.begin() && (claim = try_claim(prompt, needs_replica))) {
      break;
    }
    changed_.wait_for(lock, std::chrono::milliseconds(200));
  }
  waiting_.erase(place);
  changed_.notify_all();
  return claim;
}

void Pool::withdraw(size_t replica, bool is_coming_back) {
  const std::lock_guard lock(mutex_);
  replicas_[replica].is_ready = false;
  replicas_[replica].is_coming_back = is_coming_back;
  changed_.notify_all();
}

void Pool::make_ready(size_t replica, Admission admission) {
  const std::lock_guard lock(mutex_);
  if (admission.lora_scales != lora_scales_) {
    return;
  }
  Replica& target = replicas_[replica];
  target.slots.assign(admission.cache ? admission.cache->facts.slots : 0, {});
  target.cache = std::move(admission.cache);
  target.aborts_on_repeat = admission.aborts_on_repeat;
  target.is_ready = true;
  target.is_coming_back = false;
  changed_.notify_all();
}

bool Pool::wait_until_unused(size_t replica, std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, timeout,
                           [&] { return replicas_[replica].busy_slots + replicas_[replica].guests == 0; });
}

std::shared_ptr<const Request> Pool::lora_scales() {
  const std::lock_guard lock(mutex_);
  return lora_scales_;
}

void Pool::set_lora_scales(Request request) {
  const std::lock_guard lock(mutex_);
  lora_scales_ = std::make_shared<const Request>(std::move(request));
  for (Replica& replica : replicas_) {
    replica.is_coming_back |= std::exchange(replica.is_ready, false);
  }
}

}  // namespace statecache::proxy
