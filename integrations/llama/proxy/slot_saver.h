// Decides when a slot is saved, and sends the file to the replica's RAM cache and to the daemon. Thread-safe.
//
// A save stalls the server. So it happens when the bare server would copy the slot too, when the replica has
// been idle for a while, or when it takes a small share of the time that the content took to compute.
#pragma once

#include "llama/proxy/daemon_link.h"
#include "llama/proxy/pool.h"

namespace statecache::proxy {

class SlotSaver {
 public:
  SlotSaver(Pool& pool, DaemonLink& daemon, Counters& counters)
      : pool_(pool), daemon_(daemon), counters_(counters) {}

  bool is_cheap(const SlotContent& content) const;

  // These do nothing if the content is saved, or of no use to anyone. A failure only costs hits.
  void save_before_loss(Pool::Claim& claim);
  void save_for_daemon(Pool::Claim& claim);
  // Whatever its use, since that tells the slot's exact tokens.
  void save(Pool::Claim& claim);

  Status erase(Pool::Claim& claim);
  // Saves and erases free slots, so that a unified cache has their cells for others.
  void clear_idle_slots(size_t replica, const Pool::IdleFilter& is_wanted);

  // Call it often, for the slots that are due.
  void tend(size_t replica);
  void save_all(size_t replica);

 private:
  Clock::duration time_to_save(const SlotContent& content) const;
  Status try_save(Pool::Claim& claim);
  bool is_of_use_to_daemon(const Pool::Claim& claim) const;

  Pool& pool_;
  DaemonLink& daemon_;
  Counters& counters_;
  std::atomic<double> save_ns_per_byte_ = 1;  // as measured lately
};

}  // namespace statecache::proxy
