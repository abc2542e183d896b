// Finds a model in the local Hugging Face cache. It contacts no hub. Safe to call from any thread.
#pragma once

#include <filesystem>
#include <string>

#include "statecache/error.h"

namespace statecache::cli {

// The snapshot's folder for a name such as "Qwen/Qwen3-8B", or "Qwen/Qwen3-8B@revision".
Result<std::filesystem::path> find_in_hub_cache(const std::string& name);

// The same for a repository's folder in the cache, which holds `refs` and `snapshots`. Without a revision it
// takes main, or else the only snapshot.
Result<std::filesystem::path> snapshot_of(const std::filesystem::path& repository,
                                          const std::string& revision);

}  // namespace statecache::cli
