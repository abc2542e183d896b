#include "client/route.h"

#include <netinet/in.h>

#include "protocol/address.h"
#include "protocol/credential_file.h"
#include "util/try.h"

namespace statecache::client {
namespace {

bool is_loopback(const sockaddr_storage& peer) {
  if (peer.ss_family == AF_INET) {
    return ntohl(reinterpret_cast<const sockaddr_in&>(peer).sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
  }
  const in6_addr& address = reinterpret_cast<const sockaddr_in6&>(peer).sin6_addr;
  return peer.ss_family == AF_INET6 &&
         (IN6_IS_ADDR_LOOPBACK(&address) ||
          (IN6_IS_ADDR_V4MAPPED(&address) && address.s6_addr[12] == IN_LOOPBACKNET));
}

}  // namespace

std::string option_or_variable(const std::string& option, const char* variable) {
  return option.empty() ? protocol::environment(variable) : option;
}

Route::Route(const ClientOptions& options)
    : token_file_(option_or_variable(options.token_file, "STATECACHE_TOKEN_FILE")),
      tls_(option_or_variable(options.tls_ca, "STATECACHE_TLS_CA"),
           option_or_variable(options.tls_certificate, "STATECACHE_TLS_CERTIFICATE"),
           option_or_variable(options.tls_key, "STATECACHE_TLS_KEY")) {
  std::string& address = endpoint_.address = option_or_variable(options.address, "STATECACHE_ADDRESS");
  if (address.empty()) {
    address = protocol::default_socket();
  }
  if (const size_t end = address.find("://"); end < address.find('/')) {
    const std::string scheme = util::to_lower(address.substr(0, end));
    scheme_ = scheme == "tls" ? Scheme::Tls : scheme == "tcp" ? Scheme::Tcp : Scheme::Unknown;
    if (scheme_ != Scheme::Unknown) {
      address.erase(0, end + 3);
      address.erase(address.find_last_not_of('/') + 1);
    }
  }
  endpoint_.is_unix = scheme_ == Scheme::None && protocol::is_socket_path(address);
  endpoint_.in_default_dir = endpoint_.is_unix && address == protocol::default_socket();
  if (scheme_ == Scheme::None && !endpoint_.is_unix && tls_.has_files()) {
    scheme_ = Scheme::Tls;
  }
}

Result<Socket> Route::connect(const Deadline& deadline) const {
  if (scheme_ == Scheme::Unknown) {
    return util::invalid("the address starts with {}, expected tls://, tcp://, host:port or a socket path",
                         util::quote(address().substr(0, address().find("://") + 3)));
  }
  std::unique_ptr<protocol::TlsSession> session;
  if (scheme_ == Scheme::Tls) {
    SC_ASSIGN(const protocol::TcpAddress parsed, protocol::parse_tcp_address(address()));
    SC_ASSIGN(session, tls_.begin(parsed.host));
  }
  SC_ASSIGN(ProcessFd fd, dial(endpoint_, deadline));
  if (!token_file_.empty() && !is_unix()) {
    sockaddr_storage peer{};
    socklen_t size = sizeof peer;
    // It fails only if the connection has ended already, which sending then reports.
    if (::getpeername(fd.get(), reinterpret_cast<sockaddr*>(&peer), &size) == 0) {
      SC_TRY(check_token_is_safe(peer));
    }
  }
  Socket socket(std::move(fd), endpoint_);
  if (session != nullptr) {
    SC_TRY(socket.start_tls(std::move(session), deadline));
  }
  return socket;
}

Result<std::string> Route::token() const {
  return token_file_.empty() ? std::string() : protocol::read_token(token_file_);
}

Status Route::check_token_is_safe(const sockaddr_storage& peer) const {
  if (scheme_ == Scheme::None && !is_loopback(peer)) {
    return util::invalid(
        "the token would travel unencrypted to {}; start the address with tls://, or with tcp:// if the "
        "network is private",
        util::quote(address()));
  }
  return {};
}

}  // namespace statecache::client
