// What the daemon says on its admin socket. Immutable, and safe to share between threads.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include <functional>
#include "statecache/error.h"

namespace statecache::cli {

// A JSON value. One that is absent or of another type reads as zero or empty, so that the CLI can show the
// answers of an older or newer daemon.
class Answer {
 public:
  Answer();
  // An answer that isn't "ok" is an error, with the daemon's code.
  static Result<Answer> parse(std::string_view line);

  Answer operator[](std::string_view name) const;
  std::vector<Answer> items() const;
  std::vector<std::string> names() const;

  bool is_null() const;
  uint64_t number() const;
  double real() const;
  std::string text() const;  // safe to print on a terminal
  std::string json() const;  // on one line

  // An object's fields in two columns, without "ok".
  std::string as_fields(const std::function<bool(const std::string& name)>& is_hidden = {}) const;

 private:
  explicit Answer(std::shared_ptr<const nlohmann::ordered_json> value) : value_(std::move(value)) {}

  std::shared_ptr<const nlohmann::ordered_json> value_;
};

}  // namespace statecache::cli
