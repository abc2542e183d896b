// Tells from a config field's name whether it may shape the cache. Safe to call from any thread.
#pragma once

#include <string_view>

namespace statecache::cli {

// It errs towards yes: a refusal names the field, and a wrong size would go unnoticed.
bool hints_at_cache_structure(std::string_view field);

}  // namespace statecache::cli
