// HTTP addresses, and the way to one. An origin is "http[s]://HOST[:PORT]", as parse_endpoint gives it. Safe
// to call from any thread.
#pragma once

#include <string>
#include <string_view>

#include "statecache/error.h"

namespace statecache::s3 {

struct Proxy {
  std::string origin;             // empty for none
  std::string user_and_password;  // a secret, percent-encoded
  bool obeys_no_proxy = false;    // the variable
};

struct Route {
  std::string origin;
  Proxy proxy;
  std::string ca_file;  // empty for the system's
};

struct HttpUrl {
  std::string origin;
  std::string target;  // the path and the query, which may hold a secret

  bool operator==(const HttpUrl&) const = default;
};

// Whether it has only ASCII letters, digits and that punctuation.
bool is_made_of(std::string_view text, std::string_view punctuation);

// Errors never quote the text.
Result<std::string> parse_endpoint(std::string_view text);
Result<HttpUrl> parse_http_url(std::string_view text);

// These give a part of the origin. An IPv6 address keeps its brackets.
std::string_view host_of(std::string_view origin);
std::string_view authority_of(std::string_view origin);  // as the Host header has it

// These go by the spelling, and resolve no name.
bool is_ip_address(std::string_view host);
// Where AWS's SDKs let a container's token go without TLS: loopback, and the agents of ECS and EKS.
bool is_container_host(std::string_view host);

}  // namespace statecache::s3
