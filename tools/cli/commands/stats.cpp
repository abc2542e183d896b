#include "cli/admin.h"

namespace statecache::cli {

Command stats_command() {
  return {
      "stats", "Show what the store holds, and the daemon's counters", {}, [](const Arguments& arguments) {
        return ask_daemon("stats", arguments);
      }};
}

}  // namespace statecache::cli
