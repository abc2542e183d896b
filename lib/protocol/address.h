// Where the daemon listens.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "statecache/error.h"

namespace statecache::protocol {

constexpr std::string_view kDefaultNamespace = "default";

struct TcpAddress {
  std::string host;
  uint16_t port = 0;
};

// Anything with a slash, or without a colon, is a socket path.
bool is_socket_path(std::string_view address);
Status check_socket_path(std::string_view path);

// host:port, or [IPv6]:port.
Result<TcpAddress> parse_tcp_address(std::string_view address);

// An environment variable, or nothing if it is unset.
std::string environment(const char* name);

// The directory of the default sockets: statecache/ under XDG_RUNTIME_DIR, or else /tmp/statecache-UID.
std::string default_runtime_dir();
std::string default_socket();
std::string default_admin_socket();

// Fails unless the directory belongs to this user, and no other can write to it. Anyone can create
// a name under /tmp, so both sides check the default directory before they use it.
Status check_private_dir(const std::string& path);

}  // namespace statecache::protocol
