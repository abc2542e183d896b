// Who we are to a bucket. Plain values, which must never reach a log or an error.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "statecache/error.h"

namespace statecache::s3 {

constexpr size_t kMaxCredentialBytes = 8192;

struct Credentials {
  std::string access_key;
  std::string secret_key;
  std::string session_token;
  std::optional<std::chrono::sys_seconds> expiry;

  bool operator==(const Credentials&) const = default;
};

// Gives them back if they are whole and fit into a header. `source` stands for them in errors.
Result<Credentials> checked(Credentials found, const std::string& source);

}  // namespace statecache::s3
