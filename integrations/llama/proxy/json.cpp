#include "llama/proxy/json.h"

namespace statecache::proxy {

Json parse_json(std::string_view text) {
  Json value = Json::parse(text, nullptr, false);
  if (value.is_discarded()) {
    value = nullptr;
  }
  return value;
}

std::string to_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

const Json& member(const Json& object, const char* name) {
  static const Json null;
  return object.contains(name) ? object[name] : null;
}

const Json::array_t& items_of(const Json& list) {
  static const Json::array_t none;
  return list.is_array() ? list.get_ref<const Json::array_t&>() : none;
}

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : "";
}

uint64_t count_of(const Json& value) {
  return value.is_number_unsigned() ? value.get<uint64_t>() : 0;
}

std::optional<Tokens> tokens_of(const Json& list) {
  if (!list.is_array()) {
    return std::nullopt;
  }
  Tokens tokens;
  for (const Json& token : list) {
    if (!token.is_number_unsigned() || token.get<uint64_t>() > INT32_MAX) {
      return std::nullopt;
    }
    tokens.push_back(token.get<uint32_t>());
  }
  return tokens;
}

}  // namespace statecache::proxy
