// Lenient reading of clients' and servers' JSON: what is absent, or of another type, reads as empty.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

namespace statecache::proxy {

// A chat template prints tools as they were written, so the order of keys is part of a prompt.
using Json = nlohmann::ordered_json;
using Tokens = std::vector<uint32_t>;

// These two are the only users of the library's parser and printer, which are slow to compile.
Json parse_json(std::string_view text);  // null if it isn't JSON
std::string to_text(const Json& value);

// A member of an object, or null.
const Json& member(const Json& object, const char* name);
const Json::array_t& items_of(const Json& list);
std::string text_of(const Json& value);
uint64_t count_of(const Json& value);
// Nothing unless it is a list of token ids.
std::optional<Tokens> tokens_of(const Json& list);

}  // namespace statecache::proxy
