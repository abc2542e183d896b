#include "cli/command.h"

namespace statecache::cli {

Command put_command();
Command lookup_command();
Command get_command();
Command explain_command();
Command size_command();
Command quality_command();
Command admit_command();
Command simulate_command();
Command manifest_check_command();
Command manifest_diff_command();
Command manifest_from_hf_command();
Command status_command();
Command stats_command();
Command report_command();
Command top_command();
Command warm_command();
Command manifests_command();
Command list_command();
Command clients_command();
Command pin_command();
Command unpin_command();
Command evict_command();
Command clear_command();
Command gc_command();
Command verify_command();
Command flush_command();
Command snapshot_command();
Command fsck_command();
Command config_command();
Command set_command();
Command reload_command();
Command drain_command();
Command resume_command();
Command shutdown_command();
Command help_command();

const std::vector<Command>& commands() {
  static const std::vector<Command> kCommands = {
      put_command(),
      lookup_command(),
      get_command(),
      explain_command(),
      size_command(),
      quality_command(),
      admit_command(),
      simulate_command(),
      {.name = "manifest", .summary = "Check, compare or write manifests"},
      manifest_check_command(),
      manifest_diff_command(),
      manifest_from_hf_command(),
      status_command(),
      stats_command(),
      report_command(),
      top_command(),
      manifests_command(),
      list_command(),
      clients_command(),
      warm_command(),
      pin_command(),
      unpin_command(),
      evict_command(),
      clear_command(),
      gc_command(),
      verify_command(),
      flush_command(),
      snapshot_command(),
      fsck_command(),
      config_command(),
      set_command(),
      reload_command(),
      drain_command(),
      resume_command(),
      shutdown_command(),
      help_command(),
  };
  return kCommands;
}

const std::vector<Parameter>& global_flags() {
  static const std::vector<Parameter> kFlags = {
      {"--json", "", "Print the result or the error as one JSON object"},
      {"--connect", "ADDRESS", "The daemon's socket path, host:port or tls://host:port [STATECACHE_ADDRESS]"},
      {"--admin-socket", "PATH", "The daemon's admin socket [STATECACHE_ADMIN_SOCKET]"},
      {"--namespace", "NAME", "The namespace to work in [STATECACHE_NAMESPACE]"},
      {"--client-name", "NAME", "This client's name in `statecache clients` [STATECACHE_CLIENT_NAME]"},
      {"--token-file", "FILE", "A file with the namespace's access token [STATECACHE_TOKEN_FILE]"},
      {"--tls-ca", "FILE", "Use TLS, and trust the CA certificates in this PEM file [STATECACHE_TLS_CA]"},
      {"--tls-certificate", "FILE", "This client's PEM certificate chain [STATECACHE_TLS_CERTIFICATE]"},
      {"--tls-key", "FILE", "The PEM private key of --tls-certificate [STATECACHE_TLS_KEY]"},
      {"--timeout", "DURATION", "Give up on the daemon after this long, such as 500ms, 30s or 2m"},
  };
  return kFlags;
}

}  // namespace statecache::cli
