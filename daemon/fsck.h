// `statecached --fsck`, which `statecache fsck` runs.
#pragma once

#include <string>

namespace statecache::daemon {

// Prints the report, and returns the exit status: 0 clean or repaired, 1 faults found, 2 no store, 3 failed.
int run_fsck(const std::string& data_dir, bool repair, bool as_json);

}  // namespace statecache::daemon
