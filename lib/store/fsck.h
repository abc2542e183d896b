// Checks and repairs a stopped store. Each call locks the directory while it runs.
#pragma once

#include <string>
#include <vector>

#include "statecache/error.h"
#include "store/settings.h"
#include "store/stats.h"

namespace statecache::store {

constexpr size_t kMaxListedFaults = 100;

struct Findings {
  Verified blocks;
  uint64_t leftover_files = 0;  // of puts that a crash cut short; no fault, and deleted at the next start
  uint64_t fault_count = 0;
  std::vector<std::string> faults;  // the first of them
};

// Reads every file, and changes none.
Result<Findings> check_store(const Directories& directories, bool has_memory);

// Drops what is damaged, and rebuilds the index if it is. It evicts nothing. Returns what it found before.
Result<Findings> repair_store(const Directories& directories, bool has_memory);

}  // namespace statecache::store
