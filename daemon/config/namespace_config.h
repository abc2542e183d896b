// The [namespaces.NAME] tables of the config file. Safe to call from any thread.
#pragma once

#include "daemon/config/config.h"
#include "daemon/config/config_file.h"

namespace statecache::daemon {

constexpr size_t kMaxNamespaces = 256;
constexpr size_t kMaxGrantItems = 256;   // in one list
constexpr size_t kMaxGrantTokens = 256;  // in one list's files together
constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxTokenBytes = 4096;

// Adds them to the config, with users and groups looked up and token files read. An error starts with the
// line's number, and quotes nothing that could be a token.
Status apply_namespaces(const std::string& file, const ConfigLine& table, Config& config);

// The tables, as a config file would have them.
std::string print_namespaces(const Config& config);

}  // namespace statecache::daemon
