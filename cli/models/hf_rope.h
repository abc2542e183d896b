// What a config says of its rotary embeddings. No I/O.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "cli/models/hf_config.h"

namespace statecache::cli {

// For identity.extra: users change these without changing the weights, and the state changes with them.
std::map<std::string, std::string> rope_settings(const HfConfig& config);

// Nothing if the frequencies are the same at every length.
Result<std::optional<RopeSwitch>> rope_switch(const HfConfig& config);

// How many of a head's values are rotated.
Result<uint64_t> rotated_size(const HfConfig& config, uint64_t head_size);

}  // namespace statecache::cli
