// Reads a TOML file. Safe to call from any thread.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "statecache/error.h"

namespace statecache::daemon {

constexpr size_t kMaxConfigBytes = 256 << 10;
constexpr size_t kMaxConfigLineBytes = 4096;
constexpr size_t kMaxConfigDepth = 16;  // of open brackets, and of the parts of one key

struct ConfigLine {
  size_t number = 0;
  std::string key;
  std::optional<std::string> value;  // as a flag would have it; nothing for a table, a list or a date
  bool is_table = false;
  bool is_list = false;
  std::vector<ConfigLine> children;  // of either, down to the items of a list in a table in a table
};

// In the file's order.
Result<std::vector<ConfigLine>> read_config_file(const std::string& path);

}  // namespace statecache::daemon
