// A fuzz target for each parser that reads bytes from outside.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "util/bytes.h"

namespace statecache::test {

struct FuzzTarget {
  std::string_view name;
  // Returns whether the parser took the input. Throws if what it made of it is wrong.
  bool (*parse)(util::Bytes input);
  std::vector<std::string> (*seeds)();  // inputs that it takes
};

std::span<const FuzzTarget> fuzz_targets();

}  // namespace statecache::test
