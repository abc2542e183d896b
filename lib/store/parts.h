// A store's parts, in the order in which they depend on each other.
#pragma once

#include "store/read_ahead.h"
#include "store/upkeep.h"

namespace statecache::store {

struct Parts {
  Parts(DataDir dir, const Settings& settings) : core(std::move(dir), settings) {}

  Core core;
  Syncer syncer{core};
  Leases leases{core.tree, core.counters, core.settings};
  ReadAhead read_ahead{core.dir};
  Pins pins{core};
  Upkeep upkeep{core, syncer, leases, pins};
  std::mutex removal_mutex;  // one clear or eviction by an operator at a time
};

}  // namespace statecache::store
