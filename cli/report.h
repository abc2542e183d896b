// What a command has to say, in both of the forms that it may be printed in. Plain values.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "statecache/error.h"

namespace statecache::cli {

enum class ExitStatus : uint8_t {
  Done = 0,
  Miss = 1,  // also for manifests that differ, or a prompt that `warm` left unstored
  BadInput = 2,
  Failed = 3,
};

// In quotes, and ASCII only, so that no control character reaches a terminal.
std::string json_string(std::string_view text);

// Builds a JSON object on one line, with the fields in the order given.
class JsonObject {
 public:
  JsonObject& text(std::string_view name, std::string_view value);
  JsonObject& number(std::string_view name, uint64_t value);
  JsonObject& boolean(std::string_view name, bool value);
  JsonObject& objects(std::string_view name, const std::vector<JsonObject>& values);
  JsonObject& raw(std::string_view name, std::string_view json);

  std::string dump() const { return "{" + fields_ + "}"; }

 private:
  std::string fields_;
};

// The start of a command's JSON: "ok", and after a failure "error" and "code".
JsonObject succeeded();
JsonObject failed(const Error& error);

struct Report {
  ExitStatus status = ExitStatus::Done;
  std::string text;  // for people: whole lines, safe to print on a terminal
  std::string json;  // one object
};

Report report_of(const Error& error);

// Such as "1 token" and "2 tokens".
std::string count_of(uint64_t count, std::string_view noun);

}  // namespace statecache::cli
