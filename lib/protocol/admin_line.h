// The words of a line on the admin socket.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "statecache/error.h"

namespace statecache::protocol {

constexpr size_t kMaxAdminLineBytes = 16 << 10;

// Splits at spaces and tabs, as a shell does: single quotes keep all within them, double quotes all but a
// backslash, and a backslash keeps the next character. The line is UTF-8 without control characters; a byte
// order mark and a final CR are ignored.
Result<std::vector<std::string>> split_admin_line(std::string_view line);

// Text that splits into that one word.
std::string quote_admin_word(std::string_view word);

}  // namespace statecache::protocol
