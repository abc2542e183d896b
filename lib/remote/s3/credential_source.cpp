#include "remote/s3/credential_source.h"

#include <algorithm>
#include <array>

#include "remote/s3/aws_config.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/text_file.h"
#include "util/try.h"

namespace statecache::s3 {
namespace {

constexpr uint64_t kMaxTokenBytes = 32 << 10;
constexpr const char* kEcsAgent = "http://169.254.170.2";
constexpr const char* kMetadataService = "http://169.254.169.254";
constexpr const char* kMetadataServiceIpv6 = "http://[fd00:ec2::254]";

// A token may go into a header, where a line break would start another.
Status check_token(std::string_view token, std::string_view name) {
  if (token.size() > kMaxTokenBytes ||
      !std::ranges::all_of(token, [](char c) { return c >= ' ' && c <= '~'; })) {
    return util::invalid("{} isn't one line of at most {} ASCII characters", name, kMaxTokenBytes);
  }
  return {};
}

Result<HttpUrl> url_in(std::string_view name, const std::string& text) {
  auto url = parse_http_url(text);
  if (!url) {
    return util::invalid("{} is wrong: {}", name, url.error().message);
  }
  return url;
}

Result<CredentialSource> fixed_keys(Credentials keys, const std::string& source) {
  SC_ASSIGN(keys, checked(std::move(keys), source));
  return CredentialSource(std::move(keys));
}

bool has_keys(const Profile& profile) {
  return profile.contains("aws_access_key_id") || profile.contains("aws_secret_access_key");
}

std::string describe_profile(const std::string& path) {
  return fmt::format("profile {} in {}", util::quote(profile_name()), util::printable(path));
}

Result<CredentialSource> keys_in(Profile profile, const std::string& path) {
  return fixed_keys(
      {profile["aws_access_key_id"], profile["aws_secret_access_key"], profile["aws_session_token"]},
      describe_profile(path));
}

Result<CredentialSource> web_identity(WebIdentity identity, const std::string& region) {
  if (identity.role_arn.empty()) {
    return util::invalid(
        "a web identity token needs a role: set AWS_ROLE_ARN, or role_arn beside a profile's token");
  }
  for (const std::string& name : {identity.role_arn, identity.session_name}) {
    if (!is_made_of(name, "+=,.@_-:/")) {
      return util::invalid(
          "{} can't name a role or its session: expected ASCII letters, digits and +=,.@_-:/",
          util::quote(name));
    }
  }
  SC_ASSIGN(Profile config, read_config());
  const std::string usual =
      fmt::format("https://sts.{}.amazonaws.com{}", region, region.starts_with("cn-") ? ".cn" : "");
  SC_ASSIGN(identity.sts, url_in("the STS endpoint",
                                 first_of({variable("AWS_ENDPOINT_URL_STS"), variable("AWS_ENDPOINT_URL"),
                                           config["sts.endpoint_url"], config["endpoint_url"], usual})));
  identity.session_name = first_of({identity.session_name, "statecache"});
  return CredentialSource(std::move(identity));
}

bool names_a_source(const Profile& profile) {
  return std::ranges::any_of(
      std::array{"web_identity_token_file", "credential_process", "role_arn", "sso_session", "sso_start_url"},
      [&](const char* key) { return profile.contains(key); });
}

Result<CredentialSource> source_in(Profile profile, const std::string& region) {
  if (!profile["web_identity_token_file"].empty()) {
    return web_identity({.role_arn = profile["role_arn"],
                         .session_name = profile["role_session_name"],
                         .token_file = profile["web_identity_token_file"]},
                        region);
  }
  if (!profile["credential_process"].empty()) {
    return CredentialSource(CredentialProcess{profile["credential_process"]});
  }
  // Going on to the next source would sign as somebody whom the user didn't choose.
  return util::invalid(
      "profile {} has no keys, web_identity_token_file or credential_process; for SSO or a chained role, "
      "use a credential_process that runs `aws configure export-credentials`",
      util::quote(profile_name()));
}

Result<CredentialSource> container_endpoint(const std::string& relative_uri, const std::string& full_uri) {
  ContainerEndpoint endpoint{.token = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN"),
                             .token_file = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")};
  SC_TRY(check_token(endpoint.token, "AWS_CONTAINER_AUTHORIZATION_TOKEN"));
  if (relative_uri.empty()) {
    SC_ASSIGN(endpoint.url, url_in("AWS_CONTAINER_CREDENTIALS_FULL_URI", full_uri));
  } else if (relative_uri.starts_with('/')) {
    SC_ASSIGN(endpoint.url, url_in("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", kEcsAgent + relative_uri));
  } else {
    return util::invalid("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI must start with a slash");
  }
  if (endpoint.url.origin.starts_with("http:") && !is_container_host(host_of(endpoint.url.origin))) {
    return util::invalid(
        "AWS_CONTAINER_CREDENTIALS_FULL_URI names {}, but only loopback and the agents of ECS and EKS may go "
        "without https",
        endpoint.url.origin);
  }
  return CredentialSource(std::move(endpoint));
}

Result<CredentialSource> instance_role(Profile config) {
  if (util::to_lower(variable("AWS_EC2_METADATA_DISABLED")) == "true") {
    return util::invalid("s3_instance_role is set, but AWS_EC2_METADATA_DISABLED forbids it");
  }
  const std::string mode = first_of(
      {variable("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE"), config["ec2_metadata_service_endpoint_mode"]});
  const auto origin = parse_endpoint(
      first_of({variable("AWS_EC2_METADATA_SERVICE_ENDPOINT"), config["ec2_metadata_service_endpoint"],
                util::to_lower(mode) == "ipv6" ? kMetadataServiceIpv6 : kMetadataService}));
  if (!origin) {
    return util::invalid("the metadata service's endpoint is wrong: {}", origin.error().message);
  }
  return CredentialSource(InstanceRole{*origin});
}

}  // namespace

const char* name_of(const CredentialSource& source) {
  constexpr std::array kNames = {"keys", "web_identity", "credential_process", "container", "instance_role"};
  static_assert(kNames.size() == std::variant_size_v<CredentialSource>);
  return kNames.at(source.index());
}

Result<CredentialSource> find_credential_source(const Settings& settings, const std::string& region) {
  if (!settings.credentials_file.empty()) {
    SC_ASSIGN(const Profile profile, read_profile(settings.credentials_file));
    return !has_keys(profile) && names_a_source(profile) ? source_in(profile, region)
                                                         : keys_in(profile, settings.credentials_file);
  }
  const Credentials keys{variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"),
                         variable("AWS_SESSION_TOKEN")};
  if (!keys.access_key.empty() || !keys.secret_key.empty()) {
    return fixed_keys(keys, "the environment");
  }
  SC_ASSIGN(Profile profile, read_profile(credentials_path()));
  if (has_keys(profile)) {
    return keys_in(profile, credentials_path());
  }
  SC_ASSIGN(const Profile config, read_config());
  if (has_keys(config)) {
    return keys_in(config, config_path());
  }
  if (const std::string token_file = variable("AWS_WEB_IDENTITY_TOKEN_FILE"); !token_file.empty()) {
    return web_identity({.role_arn = variable("AWS_ROLE_ARN"),
                         .session_name = variable("AWS_ROLE_SESSION_NAME"),
                         .token_file = token_file},
                        region);
  }
  profile.insert(config.begin(), config.end());
  if (names_a_source(profile)) {
    return source_in(profile, region);
  }
  const std::string relative_uri = variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
  const std::string full_uri = variable("AWS_CONTAINER_CREDENTIALS_FULL_URI");
  if (!relative_uri.empty() || !full_uri.empty()) {
    return container_endpoint(relative_uri, full_uri);
  }
  if (settings.uses_instance_role) {
    return instance_role(config);
  }
  return util::invalid(
      "there are no S3 credentials for profile {}: set s3_credentials_file, or AWS_ACCESS_KEY_ID and "
      "AWS_SECRET_ACCESS_KEY, or on EC2 s3_instance_role",
      util::quote(profile_name()));
}

Result<std::string> read_token(const std::string& path) {
  SC_ASSIGN(std::vector<std::string> lines, util::read_lines(path, kMaxTokenBytes));
  std::erase_if(lines, [](const std::string& line) { return util::trim(line).empty(); });
  if (lines.size() != 1) {
    return util::invalid("{} has {} lines, and a token is one", util::printable(path), lines.size());
  }
  std::string token(util::trim(lines.front()));
  SC_TRY(check_token(token, "the token in " + util::printable(path)));
  return token;
}

Status check_credential_source(const Settings& settings, const std::string& region) {
  SC_ASSIGN(const CredentialSource source, find_credential_source(settings, region));
  if (const auto* identity = std::get_if<WebIdentity>(&source)) {
    SC_TRY(read_token(identity->token_file));
  }
  if (const auto* endpoint = std::get_if<ContainerEndpoint>(&source);
      endpoint && !endpoint->token_file.empty()) {
    SC_TRY(read_token(endpoint->token_file));
  }
  return {};
}

}  // namespace statecache::s3
