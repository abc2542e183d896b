// The replicas and their slots, and who is using them. Thread-safe.
#pragma once

#include <atomic>
#include <condition_variable>

#include "llama/proxy/ram_cache.h"

namespace statecache::proxy {

// For several completions the server copies a slot to others that it picks, and it moves the bytes only with
// its next batch. They would overwrite a restore that came between. Thread-safe.
struct SlotCopies {
  std::atomic<uint64_t> begun = 0;
  std::atomic<uint64_t> placed = 0;  // known to be done, or to go only to slots that their request holds
};

// What a supervisor has found out about a replica, and done to it.
struct Admission {
  std::shared_ptr<const Examined> cache;  // null if it runs uncached, and then so are the next two
  std::shared_ptr<RamCache> ram_cache;
  std::shared_ptr<SlotCopies> copies;
  bool takes_message_fields = false;
  std::shared_ptr<const Request> lora_scales;  // the request that it has been sent; null for none
};

struct ReplicaStatus {
  size_t number = 0;
  bool is_ready = false;
  Admission admission;
  size_t busy_slots = 0;
  uint64_t held_tokens = 0;  // in all of its slots
};

// What a request wants of a replica that is cached.
struct Need {
  static constexpr uint32_t kAllSlots = UINT32_MAX;

  const Query* query = nullptr;  // borrowed
  std::optional<uint32_t> slot;  // that the client named
  // The server will pick among the free slots, so the request gets them all. It waits for at least this many.
  std::optional<uint32_t> free_slots;
};

class Pool {
 public:
  // The use of one slot, or a place on a replica that runs uncached. For one thread at a time.
  class Claim {
   public:
    Claim(Pool& pool, size_t replica_number, uint32_t slot_number);
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();

    const SlotContent& content() const;
    void set_content(SlotContent content);
    // For that long, requests that could use the content wait for it, though other slots are free.
    void expect_back_within(Clock::duration time);

    const size_t replica;
    const uint32_t slot;
    const Server& server;
    const Admission admission;

   private:
    Pool& pool_;
  };
  using Claims = std::vector<std::unique_ptr<Claim>>;
  using Patience = std::function<bool()>;  // asked now and then while waiting

  struct IdleSlot {
    const SlotContent& content;
    Clock::duration idle_time;          // the slot's
    Clock::duration replica_idle_time;  // 0 while it has a request
    bool is_passed_over = false;        // a later request has gone to another slot
  };
  using IdleFilter = std::function<bool(const IdleSlot&)>;  // runs under the lock

  explicit Pool(std::vector<Server> servers);

  size_t size() const { return replicas_.size(); }
  const Server& server(size_t replica) const { return replicas_[replica].server; }
  ReplicaStatus status(size_t replica);
  // For a call that needs no slot: the best of those that are ready, or else one that is coming back.
  std::optional<ReplicaStatus> any_replica();

  // The first claim is the slot that suits the query best. Earlier requests come first, but one that can't be
  // served yet holds up no other, unless it needs all slots. Empty if no replica is ready, or patience ran
  // out.
  Claims claim(const Need& need, const Patience& is_patient);
  // The free slots that hold something and are wanted, without waiting.
  Claims claim_idle(size_t number, const IdleFilter& is_wanted);

  // Until it is made ready again, it gets no requests.
  void withdraw(size_t replica, bool is_coming_back = false);
  // Its slots must be empty. It does nothing if the LoRA scales have changed meanwhile.
  void make_ready(size_t replica, Admission admission);
  bool wait_until_unused(size_t replica, Clock::time_point deadline);

  // The latest POST /lora-adapters. Setting it withdraws every replica, until its supervisor has sent it.
  std::shared_ptr<const Request> lora_scales();
  void set_lora_scales(Request request);

 private:
  struct Slot {
    SlotContent content;
    bool is_busy = false;
    Clock::time_point expected_back;
    Clock::time_point released;
  };
  struct Replica {
    Server server;
    bool is_ready = false;
    bool is_coming_back = false;  // so requests wait for it
    Admission admission;
    std::vector<Slot> slots;
    size_t claims = 0;
    Clock::time_point last_request;
    Clock::time_point last_release;
  };
  struct Waiter {
    const Need& need;
    Claims claims;
  };
  struct Offer;

  // These require the lock.
  ReplicaStatus status_of(size_t replica) const;
  std::optional<Offer> offer_of(size_t number, const Need& need) const;
  bool is_better_coming(const Query& query, uint64_t usable_tokens) const;
  Claims try_claim(const Need& need);
  void serve_waiters();

  std::mutex mutex_;  // taken before a RamCache's
  std::condition_variable changed_;
  std::vector<Replica> replicas_;
  std::list<Waiter> waiters_;
  std::shared_ptr<const Request> lora_scales_;
};

}  // namespace statecache::proxy
