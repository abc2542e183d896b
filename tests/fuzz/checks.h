// What the targets check, and the lists that fuzz_targets() joins.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "fuzz/targets.h"
#include "statecache/error.h"
#include "util/text.h"

namespace statecache::test {

using Seeds = std::vector<std::string>;

inline void require(bool condition, const char* what) {
  if (!condition) {
    throw std::logic_error(what);
  }
}

// Errors reach logs and terminals.
template <class T>
bool taken(const Result<T>& result) {
  if (!result) {
    const std::string& message = result.error().message;
    require(!message.empty() && util::is_utf8(message) &&
                std::ranges::none_of(message, [](char c) { return c >= 0 && c < ' '; }),
            "an error's message isn't plain text");
  }
  return result.has_value();
}

std::vector<FuzzTarget> disk_targets();
std::vector<FuzzTarget> fleet_targets();
std::vector<FuzzTarget> llama_targets();

}  // namespace statecache::test
