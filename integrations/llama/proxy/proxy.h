// Decides what each request gets: a slot with its prefix, some of the free slots, or a way straight through.
// Thread-safe.
#pragma once

#include "llama/proxy/slot_run.h"
#include "llama/proxy/turn_endings.h"

namespace statecache::proxy {

class Proxy {
 public:
  Proxy(Pool& pool, SlotSaver& saver, DaemonLink& daemon, Counters& counters)
      : pool_(pool), saver_(saver), daemon_(daemon), counters_(counters) {}

  void handle(Caller& caller, const Request& request);

  // Waits until no slot is in use, all are saved and no put is queued, or the time is up.
  void settle(std::chrono::seconds timeout);

 private:
  bool answer_itself(Caller& caller, const Request& request);

  // Each gives false if the client was sent nothing, so that another replica may be tried.
  bool attempt(Caller& caller, const Request& request, const ReplicaStatus& replica);
  bool set_lora_scales(Caller& caller, const Request& request);
  bool control(Caller& caller, const Request& request);
  bool act_on_slot(Caller& caller, const Request& request, const ReplicaStatus& replica);
  bool generate(Caller& caller, Job& job, const ReplicaStatus& tokenizer);
  bool run_uncached(Caller& caller, Job& job, const Pool::Claim& claim);
  bool run_in_any_slots(Caller& caller, Job& job, Pool::Claims claims);
  bool run_in_slot(Caller& caller, Job& job, Pool::Claims claims);

  Need need_of(const Job& job) const;
  Headers note_outcome(std::optional<Bypass> bypass, uint64_t restored_tokens);
  // Sends the job with those options. `on_usage` gets the reply's figures before the client does.
  Relayed send(Caller& caller, Job& job, size_t replica, const Json& options, const Headers& added,
               const std::optional<OwnPrefill>& own_prefill = {},
               const std::function<void(const Usage&, bool is_last)>& on_usage = {});
  Relayed relay(Caller& caller, const Request& request, size_t replica, Headers added = {},
                const BodyFilter& filter = {});
  void note_fault(size_t replica, const Error& error);

  Pool& pool_;
  SlotSaver& saver_;
  DaemonLink& daemon_;
  Counters& counters_;
  TurnEndings turn_endings_;
  std::atomic<bool> has_seen_salt_ = false;  // so any slot may hold salted state
};

}  // namespace statecache::proxy
