// The daemon's settings, and where they come from. docs/configuration.md lists them. Plain values.
#pragma once

#include <map>
#include <span>
#include <string>

#include "daemon/access.h"
#include "remote/tier.h"
#include "statecache/error.h"
#include "store/settings.h"
#include "util/log.h"

namespace statecache::daemon {

// A size, or a part of a file system.
struct Capacity {
  uint64_t bytes = 0;
  double percent = 0;  // in place of that
};

struct Config {
  store::Directories directories;
  std::vector<Capacity> capacities{
      {store::Settings().capacity_bytes}};  // one for every disk, or one for each
  Capacity memory_capacity;
  std::string socket;
  uint32_t socket_mode = 0600;
  std::string socket_group;
  std::string admin_socket;
  std::string listen;
  std::string tls_certificate;  // empty for plain TCP
  std::string tls_key;
  std::string tls_client_ca;  // if set, clients must show a certificate from it
  bool allow_insecure_listen = false;
  std::string metrics_listen;
  store::Settings store;  // complete_config() fills in its capacities
  GrantTable grants;      // for the same namespaces as in `store`
  remote::Settings tier;
  std::string trace_file;
  uint64_t max_connections = 1024;
  std::chrono::milliseconds stall_timeout{60'000};
  uint64_t threads = 0;
  log::Level log_level = log::Level::Info;
  bool log_json = false;

  // For each key that isn't at its default: "flag", "environment", "file" or "set".
  std::map<std::string, std::string, std::less<>> origins;
};

// One row of the table of settings. Its flag is --KEY with dashes, and its variable STATECACHE_KEY.
struct Setting {
  enum class Change { AtStart, WhileRunning };

  std::string_view key;
  std::string_view placeholder;  // "PATH", "DIR" and "FILE" in a file are relative to it; a FILE may be off
  std::string_view help;
  Change change = Change::AtStart;
  Status (*parse)(std::string_view text, Config& config) = nullptr;
  std::string (*print)(const Config& config) = nullptr;

  // It takes a list: in a file, by its flag more than once, or as lines.
  bool is_list() const { return key == "data_dir" || key == "capacity" || key == "peer_networks"; }
  std::string flag() const;
  std::string variable() const;
};

// Whether it is empty, or a word such as "off" or "never".
bool is_off(std::string_view text);

std::span<const Setting> settings();
// Whatever its letter case, and with dashes for underscores. The error names the nearest key.
Result<const Setting*> find_setting(std::string_view key);
// `name` is how the user wrote the key.
Status apply_setting(const Setting& setting, std::string_view name, std::string_view text,
                     std::string_view origin, Config& config);

// A path as that config file means it.
std::string path_in_file(const std::string& file, const std::string& path);

// Works out the capacities in bytes, and checks that the settings go together.
Status complete_config(Config& config);

// Where the default store lies for a user without a home. Anyone can create that name, so check its owner.
std::string fallback_data_parent();

// What the command line gave.
struct ConfigSources {
  std::string file;                                       // empty for none
  std::map<std::string, std::string, std::less<>> flags;  // by key
  bool skips_namespaces = false;  // for work on a stopped store, which needs no tokens
};

// Flags override the environment, which overrides the file. Safe to call from any thread.
Result<Config> load_config(const ConfigSources& sources);

}  // namespace statecache::daemon
