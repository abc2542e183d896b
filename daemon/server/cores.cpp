#include "daemon/server/cores.h"

#include <sched.h>

#include <algorithm>
#include <fstream>

namespace statecache::daemon {

size_t usable_cores(const std::string& cpu_max_path) {
  cpu_set_t allowed;
  size_t cores = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
  size_t quota = 0;
  size_t period = 0;
  // Without a quota, the first word is "max".
  if (std::ifstream(cpu_max_path) >> quota >> period && period > 0) {
    cores = std::min(cores, (quota + period - 1) / period);
  }
  return std::max<size_t>(cores, 1);
}

}  // namespace statecache::daemon
