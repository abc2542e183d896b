// Small files that people write: settings, tokens and credentials. Safe to call from any thread.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "statecache/error.h"

namespace statecache::util {

// All that is left to read of an open file. `name` stands for it in errors.
Result<std::string> read_bounded(int fd, std::string_view name, uint64_t max_bytes);

// The lines of a file, whatever its encoding and line ends. Errors name the file and never quote it.
Result<std::vector<std::string>> read_lines(const std::string& path, uint64_t max_bytes);

// Without the blanks at its ends.
std::string_view trim(std::string_view text);

}  // namespace statecache::util
