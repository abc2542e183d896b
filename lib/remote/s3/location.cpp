#include "remote/s3/location.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "util/fail.h"
#include "util/text.h"
#include "util/text_file.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::s3 {
namespace {

constexpr uint64_t kMaxProfileFileBytes = 1 << 20;
constexpr size_t kMaxPrefixBytes = 512;  // a whole key may have 1024
constexpr size_t kMaxCredentialBytes = 8192;

// A nested setting is named as in "s3.endpoint_url".
using Profile = std::map<std::string, std::string>;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return std::string(util::trim(value == nullptr ? "" : value));
}

std::string first_of(std::initializer_list<std::string> values) {
  const auto* found = std::ranges::find_if(values, [](const std::string& value) { return !value.empty(); });
  return found == values.end() ? "" : *found;
}

bool is_made_of(std::string_view text, std::string_view punctuation) {
  return std::ranges::all_of(text, [&](char c) {
    return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') ||
           punctuation.find(c) != std::string_view::npos;
  });
}

std::string_view without_last_slashes(std::string_view text) {
  return text.substr(0, text.find_last_not_of('/') + 1);
}

std::string profile_name() {
  return first_of({variable("AWS_PROFILE"), "default"});
}

// Empty if nobody named a file, and the usual one can't be read.
std::string aws_file(const char* variable_name, const char* usual_name) {
  const std::string usual = variable("HOME") + "/.aws/" + usual_name;
  const bool has_usual = !variable("HOME").empty() && ::access(usual.c_str(), R_OK) == 0;
  return first_of({variable(variable_name), has_usual ? usual : ""});
}

Result<Profile> read_section(const std::string& path, std::string_view kind, const std::string& name) {
  Profile profile;
  if (path.empty()) {
    return profile;
  }
  SC_ASSIGN(const std::vector<std::string> lines, util::read_lines(path, kMaxProfileFileBytes));
  bool is_inside = false;
  std::string parent;
  for (size_t i = 0; i < lines.size(); ++i) {
    const std::string_view line = util::trim(lines[i]);
    const size_t equals = line.find('=');
    if (line.starts_with('[') && line.find(']') != std::string_view::npos) {
      std::string_view section = util::trim(line.substr(1, line.find(']') - 1));
      if (util::to_lower(section).starts_with(std::string(kind) + " ")) {
        section = util::trim(section.substr(kind.size()));
      }
      is_inside = section == name || (name == "default" && util::to_lower(section) == name);
      parent.clear();
    } else if (!is_inside || line.empty() || line.starts_with('#') || line.starts_with(';')) {
      continue;
    } else if (equals == std::string_view::npos) {
      return util::invalid("{}, line {}: expected KEY = VALUE", util::printable(path), i + 1);
    } else {
      const std::string key = util::to_lower(util::trim(line.substr(0, equals)));
      const std::string_view value = util::trim(line.substr(equals + 1));
      const bool is_nested = !parent.empty() && lines[i].find_first_of(" \t") == 0;
      profile[is_nested ? parent + key : key] = value;
      parent = is_nested ? parent : value.empty() ? key + "." : "";
    }
  }
  return profile;
}

Result<Profile> read_config() {
  const std::string path = aws_file("AWS_CONFIG_FILE", "config");
  SC_ASSIGN(Profile profile, read_section(path, "profile", profile_name()));
  if (const auto services = profile.find("services"); services != profile.end()) {
    SC_ASSIGN(Profile nested, read_section(path, "services", services->second));
    profile.merge(nested);
  }
  return profile;
}

Credentials credentials_in(Profile profile) {
  return {profile["aws_access_key_id"], profile["aws_secret_access_key"], profile["aws_session_token"]};
}

Result<Credentials> checked(Credentials found, const std::string& source) {
  if (found.access_key.empty() || found.secret_key.empty()) {
    return util::invalid("{} has no {}", source,
                         found.access_key.empty() ? "access key id" : "secret access key");
  }
  // They go into headers.
  for (const std::string* value : {&found.access_key, &found.secret_key, &found.session_token}) {
    if (value->size() > kMaxCredentialBytes ||
        !std::ranges::all_of(*value, [](char c) { return c > ' ' && c <= '~'; })) {
      return util::invalid("{} has a credential that isn't one word of at most {} ASCII characters", source,
                           kMaxCredentialBytes);
    }
    if (value->ends_with(',') || value->ends_with(';')) {
      return util::invalid("{} has a credential that ends with a separator; remove it", source);
    }
  }
  return found;
}

Result<std::string> named(std::string_view what, const std::string& text, const Result<std::string>& parsed) {
  return parsed ? parsed
                : util::invalid("the S3 {} is {}: {}", what, util::quote(text), parsed.error().message);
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

Result<std::string> parse_endpoint(std::string_view text) {
  text = without_last_slashes(util::trim(text));
  const std::string lower = util::to_lower(text);
  const size_t host = lower.starts_with("https://") ? 8 : lower.starts_with("http://") ? 7 : 0;
  if (host == 0 || text.size() == host || !is_made_of(text.substr(host), "-._:[]")) {
    return util::invalid("expected https://HOST[:PORT] or http://HOST[:PORT], with no path or user");
  }
  const size_t colon = text.find_last_of(":]");
  if (colon >= host && text[colon] == ':' &&
      (colon == host || !util::parse_count(text.substr(colon + 1), 1, UINT16_MAX))) {
    return util::invalid("expected a host, and after it a port from 1 to {}", UINT16_MAX);
  }
  return lower;
}

Result<std::string> parse_region(std::string_view text) {
  text = util::trim(text);
  if (text.empty() || text.size() > 64 || !is_made_of(text, "-_")) {
    return util::invalid("expected a name such as us-east-1");
  }
  return util::to_lower(text);
}

Result<Location> find_location(const Settings& settings) {
  SC_ASSIGN(Profile config, read_config());
  const std::string endpoint =
      first_of({settings.endpoint, variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL"),
                config["s3.endpoint_url"], config["endpoint_url"]});
  const std::string region = first_of({settings.region, variable("AWS_REGION"),
                                       variable("AWS_DEFAULT_REGION"), config["region"], "us-east-1"});
  Location location{.ca_file = first_of({variable("AWS_CA_BUNDLE"), config["ca_bundle"]})};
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
  return location;
}

Result<Credentials> find_credentials(const Settings& settings) {
  const Credentials from_variables{variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"),
                                   variable("AWS_SESSION_TOKEN")};
  if (settings.credentials_file.empty() && !(from_variables.access_key + from_variables.secret_key).empty()) {
    return checked(from_variables, "the environment");
  }
  const std::string path =
      first_of({settings.credentials_file, aws_file("AWS_SHARED_CREDENTIALS_FILE", "credentials")});
  SC_ASSIGN(Profile profile, read_section(path, "profile", profile_name()));
  if (settings.credentials_file.empty() && profile.empty()) {
    SC_ASSIGN(profile, read_config());
    if (!profile.contains("aws_access_key_id")) {
      return util::invalid(
          "there are no S3 credentials for profile {}: set s3_credentials_file, or AWS_ACCESS_KEY_ID and "
          "AWS_SECRET_ACCESS_KEY",
          util::quote(profile_name()));
    }
  }
  return checked(credentials_in(std::move(profile)),
                 fmt::format("profile {} in {}", util::quote(profile_name()),
                             path.empty() ? "AWS's config file" : util::printable(path)));
}

}  // namespace statecache::s3
