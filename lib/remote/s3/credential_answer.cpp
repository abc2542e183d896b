#include "remote/s3/credential_answer.h"

#include <cstring>
#include <ctime>
#include <map>

#include <nlohmann/json.hpp>

#include "remote/s3/xml.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::s3 {
namespace {

using Fields = std::map<std::string, std::string>;

// The texts and numbers of a JSON object. The parser's own errors would quote the input.
Result<Fields> fields_of(std::string_view text, const std::string& source) {
  const auto json = nlohmann::json::parse(text, nullptr, false);
  if (!json.is_object()) {
    return util::fail(ErrorCode::Protocol, "{} gave no JSON object", source);
  }
  Fields fields;
  for (const auto& [name, value] : json.items()) {
    if (value.is_string() || value.is_number()) {
      fields[name] = value.is_string() ? value.get<std::string>() : value.dump();
    }
  }
  return fields;
}

Result<Credentials> credentials_in(Fields fields, const char* token_field, const std::string& source) {
  Credentials found{fields["AccessKeyId"], fields["SecretAccessKey"], fields[token_field]};
  if (const std::string& expiry = fields["Expiration"]; !expiry.empty()) {
    found.expiry = parse_expiry(expiry);
    if (!found.expiry) {
      return util::fail(ErrorCode::Protocol, "{} gave an Expiration that isn't an RFC 3339 time", source);
    }
  }
  return checked(std::move(found), "the answer of " + source);
}

}  // namespace

Result<Credentials> parse_sts_answer(std::string_view xml, const std::string& source) {
  return credentials_in(parse_role_credentials(xml), "SessionToken", source);
}

Result<Credentials> parse_process_answer(std::string_view json, const std::string& source) {
  SC_ASSIGN(Fields fields, fields_of(json, source));
  if (fields["Version"] != "1") {
    return util::fail(ErrorCode::Protocol, "{} must give \"Version\": 1", source);
  }
  return credentials_in(std::move(fields), "SessionToken", source);
}

Result<Credentials> parse_agent_answer(std::string_view json, const std::string& source) {
  SC_ASSIGN(Fields fields, fields_of(json, source));
  return credentials_in(std::move(fields), "Token", source);
}

std::optional<std::chrono::sys_seconds> parse_expiry(const std::string& text) {
  std::tm time{};
  const char* rest = ::strptime(text.c_str(), "%Y-%m-%d", &time);
  const bool has_time = rest != nullptr && (*rest == 'T' || *rest == ' ');
  rest = has_time ? ::strptime(rest + 1, "%H:%M:%S", &time) : nullptr;
  if (rest == nullptr) {
    return std::nullopt;
  }
  if (*rest == '.') {
    rest += 1 + std::strspn(rest + 1, "0123456789");
  }
  std::tm zone{};
  rest = *rest == '\0' ? rest : ::strptime(rest, "%z", &zone);
  if (rest == nullptr || *rest != '\0') {
    return std::nullopt;
  }
  return std::chrono::sys_seconds(std::chrono::seconds(::timegm(&time) - zone.tm_gmtoff));
}

}  // namespace statecache::s3
