// Strict JSON parsing. Safe to call from any thread.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "statecache/error.h"

namespace statecache::model {

// Parses UTF-8; pass a file's content through util::decode_text first, and bound its size. Refuses
// duplicate keys and nesting deeper than kMaxJsonDepth. A syntax error gives its line and column.
Result<nlohmann::json> parse_json(std::string_view text);

}  // namespace statecache::model
