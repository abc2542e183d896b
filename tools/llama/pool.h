// The replicas and their slots, and who is using them. Thread-safe.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "llama/examine.h"

namespace statecache::proxy {

// What a slot is known to hold.
struct SlotContent {
  bool is_known = false;  // else it may hold anything, and is erased before use
  Prompt prompt;          // the slot's tokens; for a dense model, at least their start
  uint64_t lossy_tokens = 0;

  // How much of that prompt the server could skip.
  uint64_t usable_for(const Prompt& next, bool needs_checkpoints) const;
};

struct ReplicaStatus {
  bool is_ready = false;
  std::shared_ptr<const Examined> cache;  // null while it runs uncached
  size_t busy_slots = 0;
};

// What a supervisor has found out about a replica, and done to it.
struct Admission {
  std::shared_ptr<const Examined> cache;  // null if it runs uncached
  bool aborts_on_repeat = false;
  std::shared_ptr<const Request> lora_scales;  // the request that it has been sent; null for none
};

class Pool {
 public:
  // The use of one slot, or of a replica for a request that picks its slot itself.
  class Claim {
   public:
    Claim(Pool& pool, size_t replica_number, std::optional<uint32_t> slot_number, bool alone);
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();

    const size_t replica;
    const std::optional<uint32_t> slot;
    const Server& server;
    const std::shared_ptr<const Examined> cache;
    const bool aborts_on_repeat;
    const bool is_alone;     // without a slot: no other request runs on the replica
    SlotContent content;     // the holder keeps it up to date
    bool used_slots = true;  // without a slot: whether the request may have changed any

   private:
    Pool& pool_;
  };
  using Patience = std::function<bool()>;  // asked now and then while waiting
  // Whether a request needs a replica to itself, given if that one aborts on a repeat. Asked under the lock.
  using NeedsReplica = std::function<bool(bool aborts_on_repeat)>;

  explicit Pool(std::vector<Server> servers);

  size_t size() const { return replicas_.size(); }
  const Server& server(size_t replica) const { return replicas_[replica].server; }
  std::vector<ReplicaStatus> status();

  // For a call that needs no slot. A cached replica, if one is ready.
  std::optional<size_t> any_ready();

  // First come, first served. With a prompt it gives the free slot that holds most of it, unless the replica
  // runs uncached. Null if no replica is ready, or patience ran out.
  std::unique_ptr<Claim> claim(const Prompt* prompt, const Patience& is_patient,
                               const NeedsReplica& needs_replica = {});

  // Until it is made ready again, it gets no requests.
  void withdraw(size_t replica, bool is_coming_back = false);
  // It does nothing if the LoRA scales have changed meanwhile.
  void make_ready(size_t replica, Admission admission);
  bool wait_until_unused(size_t replica, std::chrono::milliseconds timeout);

  // The latest POST /lora-adapters. Setting it withdraws every replica, until its supervisor has sent it.
  std::shared_ptr<const Request> lora_scales();
  void set_lora_scales(Request request);

 private:
  struct Slot {
    SlotContent content;
    bool is_busy = false;
    uint64_t last_use = 0;
  };
  struct Replica {
    Server server;
    bool is_ready = false;
    bool is_coming_back = false;  // so requests wait for it
    std::shared_ptr<const Examined> cache;
    bool aborts_on_repeat = false;
    std::vector<Slot> slots;
    size_t busy_slots = 0;
    size_t guests = 0;  // requests that pick their own slot. They never run beside ours.
    bool has_sole_guest = false;
    uint64_t last_use = 0;
  };

  std::unique_ptr<Claim> try_claim(const Prompt* prompt, const NeedsReplica& needs_replica);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Replica> replicas_;
  std::list<const Prompt*> waiting_;
  std::shared_ptr<const Request> lora_scales_;
  uint64_t uses_ = 0;
};

}  // namespace statecache::proxy
