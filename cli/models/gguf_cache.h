// Describes the cache that llama.cpp builds for a model, from its GGUF metadata. No I/O.
#pragma once

#include "cli/models/cache_layout.h"
#include "model_files/gguf.h"

namespace statecache::cli {

// Keys and values are f16, llama.cpp's default. What can't be accounted for is refused, by the key's name.
Result<CacheLayout> gguf_cache_layout(const model_files::GgufMetadata& metadata);

}  // namespace statecache::cli
