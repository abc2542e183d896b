#include "remote/s3/location.h"

#include "remote/s3/aws_config.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/text_file.h"
#include "util/try.h"

namespace statecache::s3 {
namespace {

constexpr size_t kMaxPrefixBytes = 512;  // a whole key may have 1024
constexpr size_t kMaxKmsKeyBytes = 2048;

std::string_view without_last_slashes(std::string_view text) {
  return text.substr(0, text.find_last_not_of('/') + 1);
}

Result<std::string> named(std::string_view what, const std::string& text, const Result<std::string>& parsed) {
  return parsed ? parsed
                : util::invalid("the S3 {} is {}: {}", what, util::quote(text), parsed.error().message);
}

// The first of those variables that is set. Its user and password never reach an error.
Result<Proxy> proxy_in_variables(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    std::string text = variable(name);
    if (text.empty()) {
      continue;
    }
    if (text.find("://") == std::string::npos) {
      text.insert(0, "http://");
    }
    Proxy proxy{.obeys_no_proxy = true};
    const size_t user = text.find("://") + 3;
    if (const size_t at = text.rfind('@'); at != std::string::npos && at >= user) {
      proxy.user_and_password = text.substr(user, at - user);
      text.erase(user, at + 1 - user);
    }
    const auto origin = parse_endpoint(text);
    if (!origin) {
      return util::invalid("{} isn't an HTTP proxy: expected http://[USER:PASSWORD@]HOST[:PORT]", name);
    }
    proxy.origin = *origin;
    return proxy;
  }
  return Proxy();
}

Status find_proxies(const std::string& setting, Location& location) {
  if (setting == kProxyFromEnvironment) {
    SC_ASSIGN(location.http_proxy, proxy_in_variables({"http_proxy", "HTTP_PROXY"}));
    SC_ASSIGN(location.https_proxy, proxy_in_variables({"https_proxy", "HTTPS_PROXY"}));
  } else {
    location.http_proxy = location.https_proxy = {.origin = setting};
  }
  return {};
}

Status check_virtual_host(const Location& location) {
  if (is_ip_address(host_of(location.endpoint))) {
    return util::invalid("s3_addressing is virtual, which needs a host name in the endpoint, and not {}",
                         location.endpoint);
  }
  const std::string& bucket = location.bucket;
  if (bucket != util::to_lower(bucket) || !is_made_of(bucket, "-.") || bucket.starts_with('.') ||
      bucket.ends_with('.') || bucket.find("..") != std::string::npos) {
    return util::invalid("s3_addressing is virtual, but the bucket {} can't be part of a host name",
                         util::quote(bucket));
  }
  return {};
}

}  // namespace

Result<std::string> parse_url(std::string_view text) {
  text = util::trim(text);
  text.remove_prefix(util::to_lower(text).starts_with("s3://") ? 5 : 0);
  text = without_last_slashes(text);
  const std::string_view bucket = text.substr(0, text.find('/'));
  const std::string prefix = std::string(text.substr(bucket.size())) + "/";
  if (bucket.size() < 3 || bucket.size() > 63 || !is_made_of(bucket, "-._")) {
    return util::invalid(
        "expected s3://BUCKET or s3://BUCKET/PREFIX, with a name of 3 to 63 letters, digits, "
        "dots and dashes");
  }
  const auto has = [&](std::string_view part) { return prefix.find(part) != std::string::npos; };
  if (prefix.size() > kMaxPrefixBytes || !is_made_of(prefix, "-._/") || has("//") || has("/./") ||
      has("/../")) {
    return util::invalid("expected a prefix of at most {} letters, digits, dots, dashes and single slashes",
                         kMaxPrefixBytes);
  }
  return "s3://" + std::string(text);
}

Result<std::string> parse_region(std::string_view text) {
  text = util::trim(text);
  if (text.empty() || text.size() > 64 || !is_made_of(text, "-_")) {
    return util::invalid("expected a name such as us-east-1");
  }
  return util::to_lower(text);
}

Result<std::string> parse_proxy(std::string_view text) {
  if (util::to_lower(util::trim(text)) == kProxyFromEnvironment) {
    return std::string(kProxyFromEnvironment);
  }
  auto origin = parse_endpoint(text);
  if (!origin) {
    return util::invalid(
        "expected http://HOST[:PORT], off, or environment; a proxy with a password goes into HTTPS_PROXY");
  }
  return origin;
}

Result<std::string> parse_kms_key(std::string_view text) {
  text = util::trim(text);
  if (text.empty() || text.size() > kMaxKmsKeyBytes || !is_made_of(text, "-_:/.")) {
    return util::invalid("expected a key's id, alias or ARN, of at most {} characters", kMaxKmsKeyBytes);
  }
  return std::string(text);
}

Route Location::route_to(const std::string& origin) const {
  return {origin, origin.starts_with("https:") ? https_proxy : http_proxy, ca_file};
}

Route Location::route() const {
  std::string origin = endpoint;
  if (addressing == Addressing::Virtual) {
    origin.insert(origin.find("://") + 3, bucket + ".");
  }
  return route_to(origin);
}

std::string Location::path() const {
  return addressing == Addressing::Virtual ? "" : "/" + bucket;
}

Result<Location> find_location(const Settings& settings) {
  SC_ASSIGN(Profile config, read_config());
  const std::string endpoint =
      first_of({settings.endpoint, variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL"),
                config["s3.endpoint_url"], config["endpoint_url"]});
  const std::string region = first_of({settings.region, variable("AWS_REGION"),
                                       variable("AWS_DEFAULT_REGION"), config["region"], "us-east-1"});
  Location location{.addressing = settings.addressing,
                    .ca_file = first_of({variable("AWS_CA_BUNDLE"), config["ca_bundle"]})};
  SC_ASSIGN(location.region, named("region", region, parse_region(region)));
  if (endpoint.empty()) {
    return util::invalid(
        "s3_url needs an endpoint: set s3_endpoint or AWS_ENDPOINT_URL; AWS's is https://s3.{}.amazonaws.com",
        location.region);
  }
  // A user's name and password in it mustn't reach the log.
  const bool has_user = endpoint.find('@') != std::string::npos;
  SC_ASSIGN(location.endpoint, named("endpoint", has_user ? "...@..." : endpoint, parse_endpoint(endpoint)));
  SC_ASSIGN(const std::string url, named("URL", settings.url, parse_url(settings.url)));
  const std::string path = url.substr(5) + "/";
  location.bucket = path.substr(0, path.find('/'));
  location.prefix = path.substr(location.bucket.size() + 1);
  if (settings.addressing == Addressing::Virtual) {
    SC_TRY(check_virtual_host(location));
  }
  if (!settings.kms_key.empty() && settings.encryption != Encryption::Kms) {
    return util::invalid("s3_kms_key is set, so s3_encryption must be sse-kms");
  }
  SC_TRY(find_proxies(settings.proxy, location));
  return location;
}

}  // namespace statecache::s3
