// A concurrent workload, and the oracle that knows what the store owes it. Findings fail the running test.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <random>
#include <thread>

#include "faults/feed_mirror.h"
#include "faults/fleet.h"

namespace statecache::test {

// Looks the prompt up and reads the hit. Wrong bytes fail the test; any other failure is the result.
Result<Match> read_checked(const Client& client, const Manifest& manifest, const Prompt& prompt);

// Like hybrid(), with keys that the daemon packs.
Manifest packed_hybrid();

struct Aftermath {
  bool lost_power = false;   // only synced puts are owed
  bool lost_memory = false;  // of other puts, a head that was on a disk may remain
  bool rebuilt = false;      // the head of a put that isn't owed may remain
};

class Ledger {
 public:
  struct Counts {
    uint64_t reads = 0;
    uint64_t owed_puts_checked = 0;
    uint64_t reads_of_the_peers_puts = 0;
    uint64_t reads_through_the_peer = 0;
    uint64_t keyed_reads = 0;
    uint64_t feed_changes = 0;
  };

  // With `evicts`, only a pinned prefix is owed. In a fleet, which is borrowed, the peer puts and reads too.
  Ledger(Daemon& daemon, uint64_t seed, bool evicts, Fleet* fleet = nullptr);

  // Puts, reads and clears on several threads, until `crash` has returned.
  void run_during(const std::function<void()>& crash);
  // Checks the daemon's own store and its feed, after a restart or between two runs.
  void audit(const Aftermath& aftermath);
  // Checks that the clears have reached the peer.
  void audit_peer();

  void add_counts_to(Counts& counts) const;

 private:
  enum class State { Attempted, Acknowledged, Synced, Unknown, Cleared };
  struct Entry {
    Prompt prompt;
    uint64_t shared_tokens = 0;  // with an earlier put
    bool is_clearable = false;
    bool is_the_peers = false;  // it was put there, so the daemon owes nothing
    State state = State::Attempted;
    bool audited = false;
  };

  // One daemon's.
  struct Clients {
    Client lasting;
    Client clearable;

    const Client& of(bool is_clearable) const { return is_clearable ? clearable : lasting; }
  };

  Clients connect(const Daemon& daemon) const;
  // One in four goes to the peer, if there is one.
  bool picks_peer(std::mt19937_64& random) const { return fleet_ != nullptr && random() % 4 == 0; }
  const Clients& clients(bool of_peer) const { return of_peer ? peers_clients_ : clients_; }
  Entry& plan_put(std::mt19937_64& random, bool is_clearable);
  void put(std::mt19937_64& random, bool is_clearable);
  void read(std::mt19937_64& random);
  void use_keyed_blocks(std::mt19937_64& random);
  void clear();
  void watch_sync();
  std::vector<Entry*> entries_where(const std::function<bool(const Entry&)>& wanted);
  void mark(const std::vector<Entry*>& entries, State from, State to);
  bool audit_entry(Entry& entry, const Aftermath& aftermath);
  void audit_feed();

  Daemon& daemon_;
  Fleet* const fleet_;
  const bool evicts_;
  const Manifest manifest_ = packed_hybrid();
  const Manifest keyed_manifest_ = dense();
  const Clients clients_;
  const Clients peers_clients_;
  const Prompt pinned_ = make_prompt(40, 1);
  std::mt19937_64 random_;
  FeedMirror mirror_;
  uint32_t last_keyed_seed_ = 0;
  std::atomic<uint64_t> reads_ = 0;
  std::atomic<uint64_t> reads_of_the_peers_puts_ = 0;
  std::atomic<uint64_t> reads_through_the_peer_ = 0;
  uint64_t keyed_reads_ = 0;
  uint64_t owed_puts_checked_ = 0;

  std::mutex mutex_;
  std::list<Entry> entries_;
  uint32_t last_seed_ = 1;
};

}  // namespace statecache::test
