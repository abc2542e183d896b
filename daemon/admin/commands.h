// The admin socket's commands. docs/admin.md describes them. Thread-safe.
#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <span>

#include "daemon/service.h"

namespace statecache::daemon::admin {

using Json = nlohmann::ordered_json;

struct Command;

struct Request {
  const Command* command = nullptr;
  std::vector<std::string> words;                         // those that aren't flags
  std::map<std::string, std::string, std::less<>> flags;  // with their dashes; a switch's value is empty

  bool has(std::string_view flag) const { return flags.contains(flag); }
  const std::string& text(std::string_view flag) const { return flags.find(flag)->second; }
};

struct Command {
  std::string_view name;
  std::string_view arguments;  // as the help shows them
  std::string_view summary;
  Result<Json> (*run)(Service&, const Request&) = nullptr;
  bool may_take_long = false;
  size_t min_words = 0;
  size_t max_words = 0;
  std::vector<std::string_view> flags;  // those that take a value
  std::vector<std::string_view> switches;
};

std::span<const Command> commands();

Result<Request> parse_request(std::string_view line);
// "PROBLEM; usage: NAME ARGUMENTS".
Error usage_error(const Command& command, std::string_view problem);

// Each gives one line of JSON, with its line end.
std::string answer(Service& service, const Request& request);
std::string error_answer(const Error& error);

}  // namespace statecache::daemon::admin
