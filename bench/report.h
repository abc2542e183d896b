// Times the sides of a comparison, and prints what came of it. For one thread.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "support/daemon.h"

namespace statecache::bench {

struct Side {
  std::string label;
  std::string ratio;               // the name of its rate over the baseline's; empty for the baseline
  test::Daemon* daemon = nullptr;  // whose processor time and memory count too
  pid_t peer = 0;                  // whose processor time counts too
  std::function<void()> prepare;   // not timed
  std::function<void()> run;
  std::function<void()> verify;  // not timed; throws
};

// What one run of a side does, in the units of its rate and of its processor time.
struct Work {
  Work(uint64_t bytes);
  static Work calls(uint64_t count);

  double amount;
  double cpu_amount;
  std::string_view rate_unit = "GB/s";
  std::string_view cpu_unit = "CPU s/GiB";
};

double seconds_of(const std::function<void()>& run);
// Calls it with 0 to threads - 1, each on a thread of its own, and passes an exception on.
void in_parallel(uint32_t threads, const std::function<void(uint32_t)>& run);
// By the better of two runs of each.
Side fastest(const std::vector<Side>& sides);

// Runs an admin command, and throws if it fails.
void run_admin(const test::Daemon& daemon, const std::string& command);
// With LRU, since where nothing is read twice the default policy may give up a run's own puts.
test::DaemonOptions full_store_options(uint32_t capacity_gibibytes);
// Calls `put` until the store evicts.
void fill_store(const test::Daemon& daemon, const std::function<void()>& put);

uint64_t disk_written_bytes(test::Daemon& daemon);
double median(std::vector<double> values);
uint64_t rss_bytes(test::Daemon& daemon);
double peak_rss_mib(test::Daemon& daemon);

class Report {
 public:
  // `only` is the one ratio that is wanted, or empty.
  explicit Report(std::string only) : only_(std::move(only)) {}

  bool wants(std::string_view ratio) const { return only_.empty() || only_ == ratio; }

  // Runs the sides in turn, five times over, and prints each one's median. The baseline is made only if
  // a side is wanted.
  void compare(std::string_view title, const Work& work, const std::function<Side()>& make_baseline,
               const std::vector<Side>& sides);

  // For a measurement that prints its own table.
  void add_ratio(const std::string& name, double ratio);

  // {"ratios": {NAME: number}}
  std::string json() const;

 private:
  std::string only_;
  std::map<std::string, double> ratios_;
};

}  // namespace statecache::bench
