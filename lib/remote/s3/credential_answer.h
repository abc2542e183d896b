// Reads what the sources of credentials answer. Safe to call from any thread.
#pragma once

#include <string_view>

#include "remote/s3/credentials.h"

namespace statecache::s3 {

// Errors name the `source`, and never quote the answer.
Result<Credentials> parse_sts_answer(std::string_view xml, const std::string& source);
Result<Credentials> parse_process_answer(std::string_view json, const std::string& source);
// Of a container's endpoint, or of EC2's metadata service.
Result<Credentials> parse_agent_answer(std::string_view json, const std::string& source);

// An RFC 3339 time, such as "2030-01-02T03:04:05Z". One without a zone is in UTC.
std::optional<std::chrono::sys_seconds> parse_expiry(const std::string& text);

}  // namespace statecache::s3
