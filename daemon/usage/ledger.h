// Keeps the meter's hourly totals across restarts, in a file for each day. docs/store-format.md specifies
// those. Thread-safe. It saves on a thread of its own, and its calls wait for the disk.
#pragma once

#include "daemon/usage/meter.h"
#include "store/store.h"
#include "util/worker_thread.h"

namespace statecache::daemon::usage {

constexpr int64_t kKeptDays = 92;

// Of the whole store.
struct DiskTotals {
  uint64_t written_bytes = 0;
  uint64_t evicted_bytes = 0;
  eviction::GhostCounts ghosts;
  uint64_t capacity_bytes = 0;  // that the ghosts' counts are for

  // Counts for another capacity replace the earlier ones.
  DiskTotals& operator+=(const DiskTotals& later);
  DiskTotals since(const DiskTotals& earlier) const;
  bool empty() const { return written_bytes == 0 && evicted_bytes == 0 && ghosts.lookup_tokens == 0; }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(written_bytes, evicted_bytes, ghosts, capacity_bytes);
  }
};

struct Hour {
  SeriesTable series;
  DiskTotals disk;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(series, disk);
  }
};

struct Records {
  std::map<int64_t, Hour> hours;         // by hours since 1970
  std::map<Digest, std::string> models;  // a name for each manifest, which outlasts its state
  PrefillRates rates;

  void add(const Records& later);
  template <class Archive>
  void serialize(Archive& archive) {
    archive(hours, models, rates);
  }
};

// What people call the model of each stored manifest.
std::map<Digest, std::string> model_names(store::Store& store);

class Ledger {
 public:
  // It borrows both.
  Ledger(Meter& meter, store::Store& store);
  ~Ledger();

  // A failure is logged, and the totals wait for the next try.
  void save();
  // From that hour on, with what isn't saved yet.
  Result<Records> read(int64_t first_hour);

 private:
  // For the thread.
  void collect();
  void save_now();
  Status save_day(int64_t day, const Records& more);
  Result<std::vector<int64_t>> saved_days() const;
  Result<Records> load_day(int64_t day) const;
  std::string path_of(int64_t day) const;

  Meter& meter_;
  store::Store& store_;
  std::map<int64_t, Records> unsaved_;  // by day
  DiskTotals collected_;
  bool has_failed_ = false;
  util::WorkerThread thread_;  // last, so that it ends first
};

}  // namespace statecache::daemon::usage
