#include "remote/s3/credential_fetch.h"

#include "remote/s3/credential_answer.h"
#include "remote/s3/subprocess.h"
#include "remote/s3/transfer.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::s3 {
namespace {

constexpr size_t kMaxErrorCodeBytes = 64;
constexpr size_t kMaxRoleNameBytes = 64;
constexpr int kMetadataSessionSeconds = 60;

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
        "Action=AssumeRoleWithWebIdentity&Version=2011-06-15"
        "&RoleArn={}&RoleSessionName={}&WebIdentityToken={}",
        encode(identity.role_arn, false), encode(identity.session_name, false), encode(token, false));
    SC_ASSIGN(const std::string xml, ask(source, location_.route_to(identity.sts.origin),
                                         {.method = Method::Post,
                                          .target = identity.sts.target,
                                          .headers = {"Content-Type: application/x-www-form-urlencoded"},
                                          .source = from_text(form),
                                          .source_bytes = form.size()}));
    return parse_sts_answer(xml, source);
  }

  Result<Credentials> operator()(const CredentialProcess& process) const {
    const std::string source = "credential_process";
    const auto output =
        output_of(process.command, kMaxCredentialAnswerBytes, kCredentialProcessTimeout, stopping_);
    if (!output) {
      return util::fail(ErrorCode::Unavailable, "{}: {}", source, output.error().message);
    }
    return parse_process_answer(*output, source);
  }

  Result<Credentials> operator()(const ContainerEndpoint& endpoint) const {
    const std::string source = "the container endpoint at " + endpoint.url.origin;
    SC_ASSIGN(const std::string token,
              endpoint.token_file.empty() ? endpoint.token : read_token(endpoint.token_file));
    Request request{.target = endpoint.url.target};
    if (!token.empty()) {
      request.headers.push_back("Authorization: " + token);
    }
    SC_ASSIGN(const std::string json, ask(source, direct_route_to(endpoint.url.origin), request));
    return parse_agent_answer(json, source);
  }

  // IMDSv2. There is no falling back to the version without a session.
  Result<Credentials> operator()(const InstanceRole& instance) const {
    const std::string source = "the metadata service at " + instance.origin;
    const Route route = direct_route_to(instance.origin);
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
    SC_ASSIGN(const std::string roles, ask(source + " (asked for the instance's role)", route, request));
    const std::string role = roles.substr(0, roles.find_first_of("\r\n"));
    if (role.empty() || role.size() > kMaxRoleNameBytes || !is_made_of(role, "+=,.@_-")) {
      return util::fail(ErrorCode::Protocol, "{} names no role", source);
    }
    request.target += role;
    SC_ASSIGN(const std::string json, ask(source, route, request));
    return parse_agent_answer(json, source);
  }

 private:
  // An agent answers for the machine that asks, so through a proxy it would give the proxy's role.
  Route direct_route_to(const std::string& origin) const {
    return {.origin = origin, .ca_file = location_.ca_file};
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
      return util::fail(ErrorCode::Unavailable, "no usable answer from {}: {}", source,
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

}  // namespace statecache::s3
