// Where a bucket is, and the way to it: from the settings, and else from AWS's variables and files.
// Safe to call from any thread.
#pragma once

#include <string>
#include <string_view>

#include "remote/s3/address.h"
#include "statecache/error.h"

namespace statecache::s3 {

enum class Addressing { Path, Virtual };
enum class Encryption { Off, S3, Kms };

constexpr std::string_view kProxyFromEnvironment = "environment";

// Each text is empty where the user left it out.
struct Settings {
  std::string url;  // s3://BUCKET/PREFIX
  std::string endpoint;
  std::string region;
  std::string credentials_file;
  bool uses_instance_role = false;
  bool is_read_only = false;
  Addressing addressing = Addressing::Path;
  std::string proxy;  // an origin, or kProxyFromEnvironment
  Encryption encryption = Encryption::Off;
  std::string kms_key;
};

struct Location {
  std::string endpoint;  // without a slash at its end
  std::string region;
  std::string bucket;
  std::string prefix;  // empty, or with a slash at its end
  Addressing addressing = Addressing::Path;
  std::string ca_file;  // empty for the system's
  Proxy http_proxy;
  Proxy https_proxy;

  std::string url() const { return "s3://" + bucket + "/" + prefix; }
  // To the bucket, and its path there: empty if the host names it.
  Route route() const;
  std::string path() const;
  // To another server, with the same proxies and authorities.
  Route route_to(const std::string& origin) const;
};

// These give the value in its usual spelling.
Result<std::string> parse_url(std::string_view text);
Result<std::string> parse_region(std::string_view text);
Result<std::string> parse_proxy(std::string_view text);
Result<std::string> parse_kms_key(std::string_view text);

// There is no default endpoint. It contacts nothing, and refuses settings that contradict each other.
Result<Location> find_location(const Settings& settings);

}  // namespace statecache::s3
