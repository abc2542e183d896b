#include "cli/admin.h"

namespace statecache::cli {

Command status_command() {
  return {"status", "Show whether the daemon is serving, and where", {}, [](const Arguments& arguments) {
            return ask_daemon("status", arguments);
          }};
}

}  // namespace statecache::cli
