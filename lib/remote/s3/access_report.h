// What `status` says of this daemon's access to the bucket. Plain values, with no secret among them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace statecache::s3 {

enum class ConditionalWrites {
  Unchecked,
  Hold,
  Ignored,  // the server writes although a condition is false
  Refused,  // it doesn't write although the condition is true
};

struct CredentialReport {
  std::string source;  // such as "web_identity"; empty until there are credentials
  std::optional<int64_t> seconds_left;
  std::string renewal_failure;  // why the earlier ones are still in use
};

struct AccessReport {
  bool is_read_only = false;
  ConditionalWrites conditional_writes = ConditionalWrites::Unchecked;
  CredentialReport credentials;
};

}  // namespace statecache::s3
