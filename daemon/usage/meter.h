// Counts what became of each request's tokens, from its lookup and from what its engine reports afterwards.
// Thread-safe, and it touches only memory.
#pragma once

#include <deque>
#include <unordered_map>

#include "daemon/usage/seen_text.h"
#include "statecache/outcome.h"
#include "store/requests.h"
#include "util/mutex.h"

namespace statecache::daemon::usage {

// By StopReason, and then for lookups that stopped where their text was new.
constexpr size_t kStopCounts = 9;
std::string_view name_of_stop(size_t index);

// Recent prefills of one model, as its engines timed them.
struct PrefillRate {
  double tokens = 0;
  double seconds = 0;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(tokens, seconds);
  }
};
using PrefillRates = std::map<Series, PrefillRate>;  // of series without a client

// Hours since 1970.
int64_t current_hour();

class Meter {
 public:
  struct SinceStart {
    SeriesTable series;
    std::array<uint64_t, kStopCounts> misses{};
    std::array<uint64_t, kStopCounts> short_hits{};

    Totals sum() const;
  };

  // Each gives what it has counted.
  // For a lookup with a lease. Unless `request` is 0, its tokens are counted when its outcome comes.
  Totals note_lookup(const Series& series, const Prompt& prompt, const store::LookupResult& found,
                     uint64_t request);
  Totals note_blocks(const Series& series, const store::BlockLookupRequest& request,
                     std::span<const store::LookupResult> results);
  // For a client that reports no outcomes.
  Totals note_read(const Series& series, uint64_t tokens);
  Totals note_outcome(const Series& series, const Outcome& outcome);

  SinceStart since_start() const;
  // What was counted since the last call, by hour.
  std::map<int64_t, SeriesTable> take_hours();
  PrefillRates rates() const;
  // Keeps those that it has measured itself.
  void restore_rates(const PrefillRates& saved);

 private:
  struct Pending {
    uint64_t hit_tokens = 0;
    std::vector<LostRange> losses;
  };

  Totals add(const Series& series, Totals totals) SC_REQUIRES(mutex_);
  void count_stop(const Match& match, bool has_diverged) SC_REQUIRES(mutex_);

  SeenText seen_;
  mutable util::Mutex mutex_;
  SinceStart since_start_ SC_GUARDED_BY(mutex_);
  std::map<int64_t, SeriesTable> hours_ SC_GUARDED_BY(mutex_);
  PrefillRates rates_ SC_GUARDED_BY(mutex_);
  std::unordered_map<uint64_t, Pending> pending_ SC_GUARDED_BY(mutex_);
  std::deque<uint64_t> pending_order_ SC_GUARDED_BY(mutex_);
};

}  // namespace statecache::daemon::usage
