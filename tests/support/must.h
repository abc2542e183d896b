// The harness reports failure by throwing, which fails a test and ends the benchmark.
#pragma once

#include <stdexcept>
#include <string>

#include "statecache/error.h"

namespace statecache::test {

// The value of a Result that has to be good.
template <class T>
T must(Result<T> result, const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  if (!result) {
    throw std::runtime_error(std::string(file) + ":" + std::to_string(line) + ": " +
                             std::string(to_string(result.error().code)) + ": " + result.error().message);
  }
  if constexpr (!std::is_void_v<T>) {
    return *std::move(result);
  }
}

}  // namespace statecache::test
