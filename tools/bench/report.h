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
  std::function<void()> prepare;   // not timed
  std::function<void()> run;
  std::function<void()> verify;  // not timed; throws
};

double median(std::vector<double> values);
double peak_rss_mib(test::Daemon& daemon);

class Report {
 public:
  // `only` is the one ratio that is wanted, or empty.
  explicit Report(std::string only) : only_(std::move(only)) {}

  bool wants(std::string_view ratio) const { return only_.empty() || only_ == ratio; }

  // Runs the sides in turn, five times over, and prints each one's median. Each run moves `bytes`.
  void compare(std::string_view title, uint64_t bytes, const Side& baseline, const std::vector<Side>& sides);

  // For a measurement that prints its own table.
  void add_ratio(const std::string& name, double ratio);

  // {"ratios": {NAME: number}}
  std::string json() const;

 private:
  std::string only_;
  std::map<std::string, double> ratios_;
};

}  // namespace statecache::bench
