#include "remote/s3/credential_fetch.h"

#include <cstring>
#include <ctime>
#include <map>

#include <nlohmann/json.hpp>

#include "remote/s3/subprocess.h"
#include "remote/s3/transfer.h"
#include "remote/s3/xml.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::s3 {
namespace {

constexpr size_t kMaxErrorCodeBytes = 64;
constexpr size_t kMaxRoleNameBytes = 64;
constexpr int kMetadataSessionSeconds = 60;

using Fields = std::map<std::string, std::string>;

// The texts and numbers of a JSON object. The parser's own errors would quote the input.
Result<Fields> fields_of(const std::string& text, const std::string& source) {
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
    if (*found.expiry <= std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now())) {
      return util::fail(ErrorCode::Protocol, "{} gave credentials that have expired; check the clock",
                        source);
    }
  }
  return checked(std::move(found), "the answer of " + source);
}

// Visits a CredentialSource. It borrows the location and the flag.
class Fetch {
 public:
  Fetch(const Location& location, const std::atomic<bool>& stopping)
      : location_(location), stopping_(stopping) {}

  Result<Credentials> operator()(const Credentials& keys) const { return keys; }

  Result<Credentials> operator()(const WebIdentity& identity) const {
    const std::string source = "STS at " + identity.sts.origin;
    SC_ASSIGN(const std::string token, read_token(identity.token_file));
    const std::string form = fmt::format(
        "Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleArn={}&RoleSessionName={}&WebIdentityToken={"
        "}",
        encode(identity.role_arn, false), encode(identity.session_name, false), encode(token, false));
    SC_ASSIGN(const std::string xml, ask(source, route_to(identity.sts.origin),
                                         {.method = Method::Post,
                                          .target = identity.sts.target,
                                          .headers = {"Content-Type: application/x-www-form-urlencoded"},
                                          .source = from_text(form),
                                          .source_bytes = form.size()}));
    return credentials_in(parse_role_credentials(xml), "SessionToken", source);
  }

  Result<Credentials> operator()(const CredentialProcess& process) const {
    const std::string source = "credential_process";
    const auto output =
        output_of(process.command, kMaxCredentialAnswerBytes, kCredentialProcessTimeout, stopping_);
    if (!output) {
      return util::fail(ErrorCode::Unavailable, "{}: {}", source, output.error().message);
    }
    SC_ASSIGN(Fields fields, fields_of(*output, source));
    if (fields["Version"] != "1") {
      return util::fail(ErrorCode::Protocol, "{} must give \"Version\": 1", source);
    }
    return credentials_in(std::move(fields), "SessionToken", source);
  }

  Result<Credentials> operator()(const ContainerEndpoint& endpoint) const {
    const std::string source = "the container endpoint at " + endpoint.url.origin;
    SC_ASSIGN(const std::string token,
              endpoint.token_file.empty() ? endpoint.token : read_token(endpoint.token_file));
    Request request{.target = endpoint.url.target};
    if (!token.empty()) {
      request.headers.push_back("Authorization: " + token);
    }
    SC_ASSIGN(const std::string json, ask(source, route_to(endpoint.url.origin), request));
    SC_ASSIGN(Fields fields, fields_of(json, source));
    return credentials_in(std::move(fields), "Token", source);
  }

  // IMDSv2. There is no falling back to the version without a session.
  Result<Credentials> operator()(const InstanceRole& instance) const {
    const std::string source = "the metadata service at " + instance.origin;
    const Route route{.origin = instance.origin, .ca_file = location_.ca_file};
    SC_ASSIGN(
        const std::string session,
        ask(source, route,
            {.method = Method::Put,
             .target = "/latest/api/token",
             .headers = {fmt::format("X-aws-ec2-metadata-token-ttl-seconds: {}", kMetadataSessionSeconds)}}));
    if (session.empty() || !is_made_of(session, "-_=+/.")) {
      return util::fail(ErrorCode::Protocol, "{} gave a malformed session token", source);
    }
    Request request{.target = "/latest/meta-data/iam/security-credentials/",
                    .headers = {"X-aws-ec2-metadata-token: " + session}};
    SC_ASSIGN(const std::string roles, ask(source + ", asked for the instance's role,", route, request));
    const std::string role = roles.substr(0, roles.find_first_of("\r\n"));
    if (role.empty() || role.size() > kMaxRoleNameBytes || !is_made_of(role, "+=,.@_-")) {
      return util::fail(ErrorCode::Protocol, "{} names no role", source);
    }
    request.target += role;
    SC_ASSIGN(const std::string json, ask(source, route, request));
    SC_ASSIGN(Fields fields, fields_of(json, source));
    return credentials_in(std::move(fields), "Token", source);
  }

 private:
  Route route_to(const std::string& origin) const {
    Route route = location_.route_to(origin);
    if (is_on_link(host_of(origin))) {
      route.proxy = {};
    }
    return route;
  }

  // The body of a 200.
  Result<std::string> ask(const std::string& source, const Route& route, Request request) const {
    const std::unique_ptr<Transfer> transfer = Transfer::create();
    if (!transfer) {
      return util::fail(ErrorCode::Unavailable, "libcurl can't start");
    }
    std::string body;
    request.sink = into_text(body, kMaxCredentialAnswerBytes);
    request.headers.emplace_back("Expect:");  // the bodies are too small to ask first
    const Response response = transfer->perform(route, request, stopping_);
    if (!response.caller || !response.transport.empty()) {
      return util::fail(ErrorCode::Unavailable, "no answer from {}: {}", source,
                        response.caller ? response.transport : response.caller.error().message);
    }
    if (response.status != 200) {
      // Anything but a plain word could be the token, echoed.
      const std::string& code = response.error_code;
      const bool is_word = !code.empty() && code.size() <= kMaxErrorCodeBytes && is_made_of(code, "");
      return util::fail(ErrorCode::Unavailable, "{} answered {}{}", source, response.status,
                        is_word ? " " + util::quote(code) : "");
    }
    return body;
  }

  const Location& location_;
  const std::atomic<bool>& stopping_;
};

}  // namespace

Result<Credentials> fetch_credentials(const CredentialSource& source, const Location& location,
                                      const std::atomic<bool>& stopping) {
  return std::visit(Fetch(location, stopping), source);
}

std::optional<std::chrono::sys_seconds> parse_expiry(const std::string& text) {
  std::tm time{};
  const char* rest = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &time);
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
