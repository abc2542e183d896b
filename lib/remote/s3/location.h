// Where a bucket is, and who we are to it: from the settings, and else from AWS's variables and files.
// Safe to call from any thread.
#pragma once

#include <string>
#include <string_view>

#include "statecache/error.h"

namespace statecache::s3 {

// Each is empty where the user left it out.
struct Settings {
  std::string url;  // s3://BUCKET/PREFIX
  std::string endpoint;
  std::string region;
  std::string credentials_file;
};

struct Location {
  std::string endpoint;  // without a slash at its end
  std::string region;
  std::string bucket;
  std::string prefix;   // empty, or with a slash at its end
  std::string ca_file;  // empty for the system's

  std::string url() const { return "s3://" + bucket + "/" + prefix; }
};

struct Credentials {
  std::string access_key;
  std::string secret_key;
  std::string session_token;
};

// These give the value in its usual spelling.
Result<std::string> parse_url(std::string_view text);
Result<std::string> parse_endpoint(std::string_view text);
Result<std::string> parse_region(std::string_view text);

// There is no default endpoint, and no metadata service is asked.
Result<Location> find_location(const Settings& settings);
// Errors never quote a credential.
Result<Credentials> find_credentials(const Settings& settings);

}  // namespace statecache::s3
