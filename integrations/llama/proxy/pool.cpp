#include "llama/proxy/pool.h"

#include <algorithm>
#include <tuple>

namespace statecache::proxy {
namespace {

constexpr std::chrono::milliseconds kPatienceInterval{50};

// As llama-server has it. The few tokens that every chat starts with mustn't draw every request to one slot.
bool is_significant(uint64_t tokens, const Query& query) {
  return tokens * 10 > query.prompt.length();
}

}  // namespace

// The slot that one replica would give.
struct Pool::Offer {
  size_t replica = 0;
  uint32_t slot = 0;
  uint64_t usable_tokens = 0;     // in the slot or the RAM cache
  uint64_t continued_tokens = 0;  // the same, if they are the conversation's own
};

// Under the pool's lock.
Pool::Claim::Claim(Pool& pool, size_t replica_number, uint32_t slot_number)
    : replica(replica_number),
      slot(slot_number),
      server(pool.replicas_[replica].server),
      admission(pool.replicas_[replica].admission),
      pool_(pool) {
  ++pool.replicas_[replica].claims;
  if (admission.cache) {
    Slot& claimed = pool.replicas_[replica].slots[slot];
    claimed.is_busy = true;
    // Its holder is about to save it or to start on it, and says which.
    claimed.expected_back = Clock::now() + std::chrono::seconds(claimed.content.is_saved ? 0 : 1);
  }
}

Pool::Claim::~Claim() {
  const std::lock_guard lock(pool_.mutex_);
  Replica& owner = pool_.replicas_[replica];
  --owner.claims;
  owner.last_release = Clock::now();
  if (admission.cache) {
    owner.slots[slot].is_busy = false;
    owner.slots[slot].released = owner.last_release;
  }
  pool_.serve_waiters();
  pool_.changed_.notify_all();
}

// Only the holder writes it.
const SlotContent& Pool::Claim::content() const {
  return pool_.replicas_[replica].slots[slot].content;
}

void Pool::Claim::set_content(SlotContent content) {
  const std::lock_guard lock(pool_.mutex_);
  pool_.replicas_[replica].slots[slot].content = std::move(content);
}

void Pool::Claim::expect_back_within(Clock::duration time) {
  const std::lock_guard lock(pool_.mutex_);
  pool_.replicas_[replica].slots[slot].expected_back = Clock::now() + time;
  pool_.serve_waiters();
}

Pool::Pool(std::vector<Server> servers) {
  for (Server& server : servers) {
    replicas_.push_back({std::move(server)});
  }
}

ReplicaStatus Pool::status_of(size_t replica) const {
  const Replica& asked = replicas_[replica];
  ReplicaStatus status{replica, asked.is_ready, asked.admission, asked.claims};
  for (const Slot& slot : asked.slots) {
    status.held_tokens += slot.content.length;
  }
  return status;
}

ReplicaStatus Pool::status(size_t replica) {
  const std::lock_guard lock(mutex_);
  return status_of(replica);
}

std::optional<ReplicaStatus> Pool::any_replica() {
  const std::lock_guard lock(mutex_);
  const auto best = std::ranges::min_element(replicas_, {}, [](const Replica& replica) {
    return std::tuple(!replica.is_ready, !replica.is_coming_back, !replica.admission.cache, replica.claims);
  });
  return best->is_ready || best->is_coming_back ? std::optional(status_of(best - replicas_.begin()))
                                                : std::nullopt;
}

std::optional<Pool::Offer> Pool::offer_of(size_t number, const Need& need) const {
  const Replica& replica = replicas_[number];
  if (!replica.is_ready || !replica.admission.cache) {
    return replica.is_ready ? std::optional(Offer{number}) : std::nullopt;
  }
  const size_t slots = replica.slots.size();
  if (slots - replica.claims < std::min<size_t>(need.free_slots.value_or(1), slots) ||
      (need.slot && replica.slots[*need.slot % slots].is_busy)) {
    return std::nullopt;
  }
  const Examined& cache = *replica.admission.cache;
  const Query& query = *need.query;
  const RamCache::Found saved = replica.admission.ram_cache->find(query, cache);
  const auto rank = [&](const Slot& slot) {
    const uint64_t shared = slot.is_busy ? 0 : slot.content.shared_with(query, cache);
    const bool is_match = is_significant(shared, query) && shared >= saved.usable_tokens;
    return std::tuple(slot.is_busy, is_match ? -static_cast<int64_t>(shared) : 0, slot.content.length > 0,
                      slot.released);
  };
  const auto index = need.slot ? *need.slot % slots
                               : std::ranges::min_element(replica.slots, {}, rank) - replica.slots.begin();
  const SlotContent& held = replica.slots[index].content;
  const uint64_t in_slot = held.usable_for(query, cache);
  const SlotContent& source = in_slot >= saved.usable_tokens ? held : saved.saved->content;
  const uint64_t usable = std::max(in_slot, saved.usable_tokens);
  return Offer{number, static_cast<uint32_t>(index), usable,
               source.is_continued_by(source.shared_with(query, cache)) ? usable : 0};
}

bool Pool::is_better_coming(const Query& query, uint64_t usable_tokens) const {
  const Clock::time_point now = Clock::now();
  return std::ranges::any_of(replicas_, [&](const Replica& replica) {
    return replica.is_ready && std::ranges::any_of(replica.slots, [&](const Slot& slot) {
             const uint64_t coming = slot.is_busy && now < slot.expected_back
                                         ? slot.content.usable_for(query, *replica.admission.cache)
                                         : 0;
             return coming > usable_tokens &&
                    (is_significant(coming - usable_tokens, query) || slot.content.is_continued_by(coming));
           });
  });
}

Pool::Claims Pool::try_claim(const Need& need) {
  // A conversation stays on its replica. A prefix that many share goes wherever there is room.
  const auto rank = [&](const Offer& offer) {
    const Replica& replica = replicas_[offer.replica];
    const uint64_t usable = is_significant(offer.usable_tokens, *need.query) ? offer.usable_tokens : 0;
    // Without a cache, the replica that was used last is the likeliest to have the prefix.
    const auto age = replica.last_request.time_since_epoch() * (replica.admission.cache ? 1 : -1);
    return std::tuple(-static_cast<int64_t>(offer.continued_tokens), replica.claims,
                      -static_cast<int64_t>(usable), age);
  };
  std::optional<Offer> best;
  for (size_t number = 0; number < replicas_.size(); ++number) {
    if (const std::optional<Offer> offer = offer_of(number, need);
        offer && (!best || rank(*offer) < rank(*best))) {
      best = offer;
    }
  }
  Claims claims;
  if (!best || (!need.slot && is_better_coming(*need.query, best->usable_tokens))) {
    return claims;
  }
  Replica& replica = replicas_[best->replica];
  replica.last_request = Clock::now();
  claims.push_back(std::make_unique<Claim>(*this, best->replica, best->slot));
  for (uint32_t slot = 0; need.free_slots && slot < replica.slots.size(); ++slot) {
    if (!replica.slots[slot].is_busy) {
      claims.push_back(std::make_unique<Claim>(*this, best->replica, slot));
    }
  }
  return claims;
}

void Pool::serve_waiters() {
  for (Waiter& waiter : waiters_) {
    if (!waiter.claims.empty()) {
      continue;
    }
    waiter.claims = try_claim(waiter.need);
    if (!waiter.claims.empty()) {
      changed_.notify_all();
    } else if (waiter.need.free_slots == Need::kAllSlots) {
      return;  // or its turn might never come
    }
  }
}

Pool::Claims Pool::claim(const Need& need, const Patience& is_patient) {
  std::unique_lock lock(mutex_);
  const auto waiter = waiters_.insert(waiters_.end(), Waiter{need});
  const auto can_serve = [](const Replica& replica) { return replica.is_ready || replica.is_coming_back; };
  serve_waiters();
  while (waiter->claims.empty() && std::ranges::any_of(replicas_, can_serve) && is_patient()) {
    if (changed_.wait_for(lock, kPatienceInterval) == std::cv_status::timeout && waiter == waiters_.begin()) {
      serve_waiters();  // a slot that was expected back may be overdue
    }
  }
  Claims claims = std::move(waiter->claims);
  waiters_.erase(waiter);
  return claims;
}

Pool::Claims Pool::claim_idle(size_t number, const IdleFilter& is_wanted) {
  Claims claims;
  const std::lock_guard lock(mutex_);
  const Replica& replica = replicas_[number];
  const Clock::time_point now = Clock::now();
  const Clock::duration replica_idle_time =
      replica.claims == 0 ? now - replica.last_release : Clock::duration();
  for (uint32_t index = 0; replica.is_ready && index < replica.slots.size(); ++index) {
    const Slot& slot = replica.slots[index];
    if (!slot.is_busy && slot.content.length > 0 &&
        is_wanted(
            {slot.content, now - slot.released, replica_idle_time, replica.last_request > slot.released})) {
      claims.push_back(std::make_unique<Claim>(*this, number, index));
    }
  }
  return claims;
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
  std::swap(target.admission, admission);  // so the old files are freed after the lock
  target.is_ready = true;
  target.is_coming_back = false;
  serve_waiters();
}

bool Pool::wait_until_unused(size_t replica, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  return changed_.wait_until(lock, deadline, [&] { return replicas_[replica].claims == 0; });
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
