#include "cli/command.h"

namespace statecache::cli {

Command put_command();
Command lookup_command();
Command get_command();
Command size_command();
Command manifest_check_command();
Command manifest_diff_command();
Command status_command();
Command stats_command();

const std::vector<Command>& commands() {
  static const std::vector<Command> kCommands = {
      put_command(),
      lookup_command(),
      get_command(),
      size_command(),
      {.name = "manifest", .summary = "Check or compare manifests"},
      manifest_check_command(),
      manifest_diff_command(),
      status_command(),
      stats_command(),
  };
  return kCommands;
}

const std::vector<Parameter>& global_flags() {
  static const std::vector<Parameter> kFlags = {
      {"--json", "", "Print one JSON object, for an error too"},
      {"--connect", "ADDRESS", "The daemon's socket path or host:port [STATECACHE_ADDRESS]"},
      {"--admin-socket", "PATH", "The daemon's admin socket [STATECACHE_ADMIN_SOCKET]"},
      {"--namespace", "NAME", "The namespace to work in [STATECACHE_NAMESPACE]"},
      {"--timeout", "DURATION", "Give up on the daemon after this long, such as 500ms, 30s or 2m"},
  };
  return kFlags;
}

}  // namespace statecache::cli
