// The daemon's statistics, named once for both `stats` and /metrics.
#pragma once

#include <vector>

#include "daemon/service.h"

namespace statecache::daemon {

struct Stat {
  enum class Kind { Gauge, Counter };

  std::string_view name;
  Kind kind = Kind::Gauge;
  uint64_t value = 0;
  std::string_view help;
};

std::vector<Stat> stats_of(const Service& service, const store::Stats& stats);

}  // namespace statecache::daemon
