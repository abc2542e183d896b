// Text from and for people.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "statecache/error.h"
#include "util/bytes.h"

namespace statecache::util {

bool is_utf8(std::string_view text);

// Escapes control characters, direction overrides and bytes that aren't UTF-8, so that the text
// stays text in a log or on a terminal.
std::string printable(std::string_view text);

// printable() in single quotes, cut short if it is long.
std::string quote(std::string_view text);

std::string to_lower(std::string_view text);  // ASCII letters only
std::string to_hex(Bytes bytes);

// "; did you mean 'x'?" for the nearest word, or nothing if none is near.
std::string suggestion(std::string_view word, std::span<const std::string_view> valid_words);

// A text file's content as UTF-8, without a byte order mark. It takes UTF-16 too.
Result<std::string> decode_text(std::string_view content);

// Such as "1.5 GiB".
std::string format_bytes(uint64_t bytes);

}  // namespace statecache::util
