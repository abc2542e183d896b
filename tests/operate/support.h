// What the tests of running the daemon share.
#pragma once

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <sstream>
#include <string>
#include <vector>

#include "client/fixture.h"

namespace statecache::test {

using Json = nlohmann::json;
using ::testing::HasSubstr;
using ::testing::Not;

// For runs that end by themselves.
inline ProcessResult run_daemon(std::vector<std::string> arguments,
                                std::vector<std::string> environment = {}) {
  arguments.insert(arguments.begin(), program_path("statecached"));
  return run_program(std::move(arguments), {.environment = std::move(environment)});
}

inline bool logs(Process& process, std::string_view text) {
  return eventually([&] { return process.errors().find(text) != std::string::npos; });
}

inline std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    lines.push_back(line);
  }
  return lines;
}

}  // namespace statecache::test
