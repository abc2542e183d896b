// The values on a command line. A plain value.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "statecache/error.h"

namespace statecache::cli {

// Names are those of the Parameters, dashes included.
class Arguments {
 public:
  void set(std::string_view name, std::string value) { values_[std::string(name)] = std::move(value); }

  bool has(std::string_view name) const { return values_.contains(name); }
  // Empty if it wasn't given.
  std::string text(std::string_view name) const;
  // A count, such as 500 or 32k, of at least `minimum`, or `fallback` if it wasn't given.
  Result<uint64_t> number(std::string_view name, uint64_t fallback, uint64_t minimum = 0) const;
  // From 1 ms to 24 h. A bare number is in seconds.
  Result<std::optional<std::chrono::milliseconds>> duration(std::string_view name) const;

 private:
  std::map<std::string, std::string, std::less<>> values_;
};

}  // namespace statecache::cli
