// Where credentials come from, going by the settings and by AWS's variables and files. Safe to call from any
// thread. Nothing here contacts a server or runs a program, and errors never quote a secret.
#pragma once

#include <variant>

#include "remote/s3/credentials.h"
#include "remote/s3/location.h"

namespace statecache::s3 {

struct WebIdentity {
  HttpUrl sts;
  std::string role_arn;
  std::string session_name;
  std::string token_file;

  bool operator==(const WebIdentity&) const = default;
};

struct CredentialProcess {
  std::string command;  // it may hold a secret

  bool operator==(const CredentialProcess&) const = default;
};

struct ContainerEndpoint {
  HttpUrl url;
  std::string token;
  std::string token_file;  // it outranks the token

  bool operator==(const ContainerEndpoint&) const = default;
};

struct InstanceRole {
  std::string origin;

  bool operator==(const InstanceRole&) const = default;
};

using CredentialSource =
    std::variant<Credentials, WebIdentity, CredentialProcess, ContainerEndpoint, InstanceRole>;

// As `status` names it.
const char* name_of(const CredentialSource& source);

// Fixed keys come first, so that the variables which a cluster injects don't replace them.
Result<CredentialSource> find_credential_source(const Settings& settings, const std::string& region);

// The one line of a token's file. Tokens are rotated, so read it for each use.
Result<std::string> read_token(const std::string& path);

// Whether there is a source, and the files that it needs can be read.
Status check_credential_source(const Settings& settings, const std::string& region);

}  // namespace statecache::s3
