// How many cores the daemon has, which in a container may be few of the machine's.
#pragma once

#include <string>

namespace statecache::daemon {

// Those that it may run on, or its cgroup's quota, rounded up, if that is less. At least 1.
size_t usable_cores(const std::string& cpu_max_path = "/sys/fs/cgroup/cpu.max");

}  // namespace statecache::daemon
