// `statecached --fsck`, which `statecache fsck` runs.
#pragma once

#include "daemon/config/config.h"

namespace statecache::daemon {

// Prints the report, and returns the exit status: 0 clean or repaired, 1 faults found, 2 no store, 3 failed.
int run_fsck(const Config& config, bool repair, bool as_json);

}  // namespace statecache::daemon
