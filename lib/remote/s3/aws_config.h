// AWS's variables, and the profile that they choose from its files. Safe to call from any thread.
#pragma once

#include <map>
#include <string>

#include "statecache/error.h"

namespace statecache::s3 {

// A nested setting is named as in "s3.endpoint_url".
using Profile = std::map<std::string, std::string>;

// Empty if it isn't set.
std::string variable(const char* name);
// The first that isn't empty.
std::string first_of(std::initializer_list<std::string> values);

std::string profile_name();
// These are empty if nobody named a file, and the usual one can't be read.
std::string config_path();
std::string credentials_path();

// Empty without a path. Errors never quote the file.
Result<Profile> read_profile(const std::string& path);
// The profile in the config file, with the section of services that it names.
Result<Profile> read_config();

}  // namespace statecache::s3
