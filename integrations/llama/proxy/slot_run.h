// One request's use of its slot: fills the slot with the best prefix that can be had, and works out what it
// holds afterwards. For one thread. A fault of the daemon is only a miss.
#pragma once

#include "llama/proxy/job.h"
#include "llama/proxy/reply_reader.h"
#include "llama/proxy/slot_saver.h"

namespace statecache::proxy {

class SlotRun {
 public:
  // Borrows them all.
  SlotRun(Pool::Claim& claim, const Job& job, Pool& pool, SlotSaver& saver, DaemonLink& daemon,
          Counters& counters);

  // Leaves the slot fit for the request. It fails only if the server does.
  Status fill();
  // Only for a model that needs checkpoints: computes up to where later prompts will part from this one.
  // `dropped_tokens` are as TurnEndings gives them.
  Status make_checkpoints(uint64_t dropped_tokens, int caller_fd);

  // Around the request itself. A refused one has left the slot alone.
  void start();
  void note_reply_ends(const Usage& usage);
  void wait_for_server();  // after a reply that was cut off
  void finish(const Usage& usage, bool was_refused);

  // Tells the daemon what became of the request. Only the first call counts.
  void send_outcome(const Usage& usage);

  uint64_t restored_tokens() const { return restored_tokens_; }  // from the daemon
  const std::optional<OwnPrefill>& own_prefill() const { return own_prefill_; }

 private:
  uint64_t usable_in_slot() const;
  void make_room();
  Status restore_best();
  Status restore_from_daemon(const Hit& hit);
  Status restore(const SavedSlot& saved);
  Status prefill(const std::function<Result<Prefilled>()>& call);
  Json lora_field() const;
  SlotContent after(const SlotContent& before, uint64_t tokens, std::optional<uint64_t> reused) const;
  SlotContent after_reply(const Usage& usage) const;

  Pool::Claim& claim_;
  const Job& job_;
  const Query& query_;
  const Examined& cache_;
  Pool& pool_;
  SlotSaver& saver_;
  DaemonLink& daemon_;
  Counters& counters_;

  Match match_;
  bool is_next_turn_ = false;
  uint64_t restored_tokens_ = 0;
  uint64_t own_tokens_ = 0;  // what the slot or the RAM cache would have given without the daemon
  std::chrono::duration<double> restore_time_{};
  const uint64_t request_number_;
  bool is_alone_ = true;  // no other request slowed its prefill
  bool has_sent_outcome_ = false;
  std::optional<OwnPrefill> own_prefill_;
  SlotContent before_;  // the request
  Clock::time_point started_;
  bool is_ending_ = false;
};

}  // namespace statecache::proxy
