// The settings that say where the store lies and how much it may take there. Thread-safe.
#pragma once

#include "daemon/config/config.h"

namespace statecache::daemon {

// One on each line.
Status parse_data_dirs(std::string_view text, Config& config);
// Separated by lines or commas.
Status parse_capacities(std::string_view text, Config& config);
Result<Capacity> parse_capacity(std::string_view text);
std::string to_string(const Capacity& capacity);

// Sets the store's capacities in bytes, with a look at each file system that one is a percentage of.
Status resolve_capacities(Config& config);

}  // namespace statecache::daemon
