// Describes the cache that transformers builds for a model, from its config.json. No I/O.
#pragma once

#include <string_view>

#include "cli/models/cache_layout.h"

namespace statecache::cli {

// A float dtype, by our name or by torch's. `place` is for the error.
Result<DType> parse_hf_dtype(std::string_view place, std::string_view name);

// `dtype` takes the place of the config's. What can't be accounted for is refused, by the field's name.
Result<CacheLayout> hf_cache_layout(std::string_view config_text, std::optional<DType> dtype);

}  // namespace statecache::cli
