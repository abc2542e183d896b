// Exchanges clears and evictions between this daemon's log and one board, on a thread of its own.
// Thread-safe.
//
// Only one board of a fleet gives new clears their generations, so that a daemon which has applied one has
// applied all earlier ones. That is the bucket if there is one. The directory then only passes them on
// sooner.
#pragma once

#include "remote/clears/clear_board.h"
#include "remote/clears/clear_log.h"

namespace statecache::remote {

class ClearSync {
 public:
  using Clock = std::chrono::steady_clock;
  enum class Role : bool { Primary, Mirror };

  // It borrows the log. What it has read is out of date after `max_age`.
  ClearSync(std::unique_ptr<ClearBoard> board, ClearLog& log, Role role, Clock::duration max_age)
      : board_(std::move(board)), log_(log), role_(role), max_age_(max_age) {}

  // Sends this daemon's clears, and applies the others' even if the sending fails.
  Status sync();
  // Succeeds if the others' have been applied lately.
  Status sync_if_out_of_date();

  std::string_view board_name() const { return board_->name(); }
  // Whether the last sync could read the board, and lately.
  bool is_reachable() const;
  // Why the last sync failed; empty if it didn't.
  std::string failure() const { return outcome_.get().failure; }

 private:
  struct Outcome {
    std::optional<Clock::time_point> read_at;
    bool has_read = false;  // in the last sync
    std::string failure;
  };

  bool is_current() const;
  Status sync_and_note();
  // Each fails unless the board's rules could be read. `sent` says whether it has this daemon's too.
  Status sync_once(Status& sent);
  Result<ClearLog::Exchanged> exchange_rules(const ClearLog::Snapshot& own, Status& sent);

  const std::unique_ptr<ClearBoard> board_;
  ClearLog& log_;
  const Role role_;
  const Clock::duration max_age_;
  util::Guarded<Outcome> outcome_;
  util::WorkerThread thread_;  // last, so that it ends first
};

}  // namespace statecache::remote
