// Keeps the directory's entries for this daemon in step with its store, on a thread of its own. Thread-safe.
//
// It sends what changed, in batches. It also goes through the whole store at its start, before the entries
// expire, and whenever the directory has lost its address, as after a flush.
#pragma once

#include <deque>
#include <map>
#include <thread>

#include "remote/peers/directory.h"
#include "store/transfer/holdings.h"

namespace statecache::peers {

class Announcer {
 public:
  // It borrows both.
  Announcer(Directory& directory, store::Holdings& store) : directory_(directory), store_(store) {}
  // Withdraws the address.
  ~Announcer();

  void start(std::string address);
  // These two return at once.
  void note_change();
  // Withdraws those that the store lacks.
  void check_entries(std::span<const Digest> nodes);

  // Whether the directory may lack something that the store has had since the last note_change().
  bool is_behind() const { return has_news_ || is_sending_; }
  std::string failure() const { return failure_.get(); }

 private:
  using Clock = std::chrono::steady_clock;

  void run();
  Status step();
  Status beat();
  bool is_in_pass() const { return !unsent_in_shard_.empty() || next_shard_ < store::Holdings::kShards; }
  Status write_manifests();

  Directory& directory_;
  store::Holdings& store_;
  util::Event wake_;
  util::Guarded<std::vector<Digest>> doubtful_;
  util::Guarded<std::string> failure_;
  std::atomic<bool> has_news_ = false;
  std::atomic<bool> is_sending_ = false;
  std::atomic<bool> is_stopping_ = false;

  // For its thread.
  std::string address_;
  std::deque<Digest> changed_;
  std::vector<Digest> unsent_in_shard_;
  size_t next_shard_ = store::Holdings::kShards;
  std::map<store::ModelNamespace, Clock::time_point> manifests_seen_at_;  // in the directory
  Clock::time_point next_heartbeat_;
  Clock::time_point next_pass_;
  Clock::time_point pass_ended_at_;
  // A directory that is too small loses the address during every pass. Then the passes grow rare.
  Clock::duration pass_pause_{};
  bool has_lost_in_pass_ = false;
  std::thread thread_;
};

}  // namespace statecache::peers
