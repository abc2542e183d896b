#include "protocol/address.h"

#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>

#include "util/fail.h"
#include "util/text.h"

namespace statecache::protocol {

bool is_socket_path(std::string_view address) {
  return address.find('/') != std::string_view::npos || address.find(':') == std::string_view::npos;
}

Status check_socket_path(std::string_view path) {
  constexpr size_t kMaxBytes = sizeof(sockaddr_un::sun_path) - 1;
  if (path.empty() || path.size() > kMaxBytes || path.find('\0') != std::string_view::npos) {
    return util::invalid("the socket path {} has {} bytes, expected 1 to {} and no NUL", util::quote(path),
                         path.size(), kMaxBytes);
  }
  return {};
}

Result<TcpAddress> parse_tcp_address(std::string_view address) {
  const size_t colon = address.rfind(':');
  std::string_view host = address.substr(0, colon);
  const std::string_view digits = colon == std::string_view::npos ? "" : address.substr(colon + 1);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  }
  uint16_t port = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), port);
  if (host.empty() || error != std::errc() || end != digits.end()) {
    return util::invalid("the address {} isn't HOST:PORT with a port up to 65535", util::quote(address));
  }
  return TcpAddress{std::string(host), port};
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string default_runtime_dir() {
  // The XDG specification says to ignore a relative path.
  const std::string runtime = environment("XDG_RUNTIME_DIR");
  return runtime.starts_with('/') ? runtime + "/statecache" : fmt::format("/tmp/statecache-{}", ::geteuid());
}

std::string default_socket() {
  return default_runtime_dir() + "/data.sock";
}

std::string default_admin_socket() {
  return default_runtime_dir() + "/admin.sock";
}

Status check_private_dir(const std::string& path) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0) {
    return util::os_error(ErrorCode::Unavailable, util::printable(path), errno);
  }
  if (!S_ISDIR(status.st_mode) || status.st_uid != ::geteuid() ||
      (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    return util::fail(ErrorCode::Unavailable, "{} isn't a directory that only this user can write to",
                      util::quote(path));
  }
  return {};
}

}  // namespace statecache::protocol
