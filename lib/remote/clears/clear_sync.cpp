#include "remote/clears/clear_sync.h"

#include <thread>

#include "remote/s3/breaker.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr uint32_t kMaxRaces = 8;

Evictions in_generation(Evictions evictions, int64_t generation) {
  for (auto& [writer, own] : evictions.writers) {
    own = generation;
  }
  for (auto& [cut, own] : evictions.cuts) {
    own = generation;
  }
  for (auto& [mark, own] : evictions.salts) {
    own = generation;
  }
  return evictions;
}

// Gives the pending clears and evictions the next generations.
ClearLog::Exchanged with_pending(const ClearRules& known, const ClearLog::Snapshot& own) {
  ClearLog::Exchanged exchanged{known, known};
  ClearRules& rules = exchanged.all;
  rules.merge(in_generation(own.pending_evictions, rules.next({}, util::now_us()).generation));
  for (const store::ModelFilter& filter : own.pending) {
    const ClearRules::Rule rule = rules.next(filter, util::now_us());
    rules.merge(rule);
    // At the limit it became a clear of everything, which this store hasn't been through.
    if (rules.rules.back().generation != rule.generation) {
      exchanged.others.merge(rules.rules.back());
    }
  }
  return exchanged;
}

}  // namespace

Result<ClearLog::Exchanged> ClearSync::exchange_rules(const ClearLog::Snapshot& own, Status& sent) {
  for (uint32_t races = 1;; ++races) {
    SC_ASSIGN(const ClearBoard::Copy copy, board_->read());
    ClearRules known = copy.rules ? *copy.rules : ClearRules();
    const bool has_only_to_read = copy.rules && !own.has_pending();
    if (has_only_to_read && known.covers(own.applied)) {
      return ClearLog::Exchanged{known, known};
    }
    known.merge(own.applied);
    const Status is_writable = board_->check_writable();
    if (has_only_to_read && !is_writable) {
      return ClearLog::Exchanged{known, known};
    }
    ClearLog::Exchanged exchanged = with_pending(known, own);
    const auto is_written = is_writable ? board_->replace(copy, exchanged.all) : is_writable.error();
    if (is_written && *is_written) {
      if (!copy.rules) {
        log::warning("replaced {}'s list of clears: {}", board_->name(), copy.rules.error().message);
      }
      return exchanged;
    }
    if (!is_written) {
      sent = is_written.error();
    } else if (races == kMaxRaces) {
      sent = util::fail(ErrorCode::Busy, "other daemons changed the list of clears {} times in a row", races);
    }
    if (!sent) {
      return copy.rules ? Result<ClearLog::Exchanged>({known, known}) : sent.error();
    }
    std::this_thread::sleep_for(s3::with_jitter(std::chrono::milliseconds(5 << std::min(races, 5U))));
  }
}

Status ClearSync::sync_once(Status& sent) {
  ClearLog::Snapshot own = log_.snapshot();
  if (role_ == Role::Mirror) {
    own = {.applied = std::move(own.applied)};
  }
  SC_ASSIGN(const ClearLog::Exchanged exchanged, exchange_rules(own, sent));
  const bool has_sent_any = sent && own.has_pending();
  if (!own.is_joining && !has_sent_any && own.applied.covers(exchanged.all)) {
    return {};
  }
  return log_.apply(exchanged, own, has_sent_any);
}

Status ClearSync::sync_and_note() {
  const Clock::time_point began = Clock::now();
  Status sent;
  const Status applied = sync_once(sent);
  Status synced = applied ? sent : applied;
  const Outcome last = outcome_.get();
  Outcome outcome{applied ? began : last.read_at, applied.has_value(), synced ? "" : synced.error().message};
  if (!applied && applied.error().code == ErrorCode::VersionMismatch) {
    outcome.read_at.reset();
  }
  outcome_.exchange(outcome);
  if (!synced && last.failure.empty()) {
    log::warning("can't use {}: {}", board_->name(), outcome.failure);
  } else if (synced && (!last.read_at || !last.failure.empty())) {
    log::info("sharing state through {}", board_->url());
  }
  return synced;
}

Status ClearSync::sync() {
  return thread_.call([this] { return sync_and_note(); });
}

bool ClearSync::is_current() const {
  const auto read_at = outcome_.get().read_at;
  return read_at && Clock::now() - *read_at <= max_age_;
}

bool ClearSync::is_reachable() const {
  return outcome_.get().has_read && is_current();
}

Status ClearSync::sync_if_out_of_date() {
  if (is_current()) {
    return {};
  }
  const Status synced = thread_.call([&] { return is_current() ? Status() : sync_and_note(); });
  return is_current() ? Status() : synced;
}

}  // namespace statecache::remote
