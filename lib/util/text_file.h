// Small files that people write: settings, tokens and credentials. Safe to call from any thread.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "statecache/error.h"

namespace statecache::util {

// The lines of a file, whatever its encoding and line ends. Errors name the file and never quote it.
Result<std::vector<std::string>> read_lines(const std::string& path, uint64_t max_bytes);

// Without the blanks at its ends.
std::string_view trim(std::string_view text);

}  // namespace statecache::util
