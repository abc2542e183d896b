// Numbers, sizes and durations as people write them. Errors say what was expected, and leave it to the
// caller to name the place.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "statecache/error.h"

namespace statecache::util {

// Decimal digits alone.
Result<uint64_t> parse_count(std::string_view text, uint64_t minimum, uint64_t maximum);
// The same, or "32k" or "1.5M". As in context lengths, k is 1,024.
Result<uint64_t> parse_quantity(std::string_view text, uint64_t minimum, uint64_t maximum);

// "4096", "20G", "20 GiB", "1.5tb". K, M, G, T, P and KiB to PiB are binary; kB to PB are decimal.
Result<uint64_t> parse_size(std::string_view text);
// Text that parses to the same size.
std::string exact_size(uint64_t bytes);

// "500ms", "30m", "1.5 h", "1h30m", "7 days", up to 100 years. A bare number is in seconds.
Result<std::chrono::milliseconds> parse_duration(std::string_view text);
std::string exact_duration(std::chrono::milliseconds duration);

// Such as "2026-01-31T12:00:00Z".
std::string format_time(int64_t microseconds_since_1970);

}  // namespace statecache::util
