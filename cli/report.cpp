#include "cli/report.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "util/text.h"

namespace statecache::cli {

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

JsonObject& JsonObject::text(std::string_view name, std::string_view value) {
  return raw(name, json_string(value));
}

JsonObject& JsonObject::number(std::string_view name, uint64_t value) {
  return raw(name, std::to_string(value));
}

JsonObject& JsonObject::boolean(std::string_view name, bool value) {
  return raw(name, value ? "true" : "false");
}

JsonObject& JsonObject::objects(std::string_view name, const std::vector<JsonObject>& values) {
  std::string list;
  for (const JsonObject& value : values) {
    list += (list.empty() ? "" : ",") + value.dump();
  }
  return raw(name, "[" + list + "]");
}

JsonObject& JsonObject::raw(std::string_view name, std::string_view json) {
  fields_ += fmt::format("{}{}:{}", fields_.empty() ? "" : ",", json_string(name), json);
  return *this;
}

JsonObject succeeded() {
  return JsonObject().boolean("ok", true);
}

JsonObject failed(const Error& error) {
  return JsonObject().boolean("ok", false).text("error", error.message).text("code", to_string(error.code));
}

Report report_of(const Error& error) {
  const bool bad_input = error.code == ErrorCode::InvalidArgument || error.code == ErrorCode::MissingPrefix;
  return {
      .status = bad_input ? ExitStatus::BadInput : ExitStatus::Failed,
      .text = fmt::format("statecache: {}\n", util::printable(error.message)),
      .json = failed(error).dump(),
  };
}

std::string count_of(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace statecache::cli
