// A concurrent workload, and the oracle that knows what the store owes it. Findings fail the running test.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <random>
#include <thread>

#include "faults/faulty_disk.h"

namespace statecache::test {

// Looks the prompt up and reads the hit. Wrong bytes fail the test; any other failure is the result.
Result<Match> read_checked(const Client& client, const Manifest& manifest, const Prompt& prompt);

struct Aftermath {
  bool lost_power = false;   // only synced puts are owed
  bool lost_memory = false;  // of other puts, a head that was on a disk may remain
  bool rebuilt = false;      // the head of a put that isn't owed may remain
};

class Ledger {
 public:
  // With `evicts`, only a pinned prefix is owed.
  Ledger(Daemon& daemon, uint64_t seed, bool evicts);

  // Puts, reads and clears on several threads, until `crash` has returned.
  void run_during(const std::function<void()>& crash);
  // Checks a restarted daemon.
  void audit(const Aftermath& aftermath);

  uint64_t owed_puts_checked() const { return owed_puts_checked_; }
  uint64_t reads() const { return reads_; }

 private:
  enum class State { Attempted, Acknowledged, Synced, Unknown, Cleared };
  struct Entry {
    Prompt prompt;
    uint64_t shared_tokens = 0;  // with an earlier put
    bool is_clearable = false;
    State state = State::Attempted;
    bool audited = false;
  };

  const Client& client_of(const Entry& entry) const {
    return entry.is_clearable ? clearable_client_ : client_;
  }
  Entry& plan_put(std::mt19937_64& random, bool is_clearable);
  void put(std::mt19937_64& random, bool is_clearable);
  void read(std::mt19937_64& random);
  void clear();
  void watch_sync();
  std::vector<Entry*> entries_where(const std::function<bool(const Entry&)>& wanted);
  void mark(const std::vector<Entry*>& entries, State from, State to);
  bool audit_entry(Entry& entry, const Aftermath& aftermath);

  Daemon& daemon_;
  const bool evicts_;
  const Manifest manifest_ = hybrid();
  const Client client_;
  const Client clearable_client_;
  const Prompt pinned_ = make_prompt(40, 1);
  std::mt19937_64 random_;
  std::atomic<uint64_t> reads_ = 0;
  uint64_t owed_puts_checked_ = 0;

  std::mutex mutex_;
  std::list<Entry> entries_;
  uint32_t last_seed_ = 1;
};

}  // namespace statecache::test
