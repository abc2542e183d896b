#include "daemon/exposure.h"

#include <netdb.h>
#include <netinet/in.h>

#include <memory>

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "wire/address.h"

namespace statecache::daemon {
namespace {

bool is_loopback(const addrinfo& address) {
  if (address.ai_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(address.ai_addr)->sin6_addr);
  }
  return ntohl(reinterpret_cast<const sockaddr_in*>(address.ai_addr)->sin_addr.s_addr) >> 24U ==
         IN_LOOPBACKNET;
}

}  // namespace

std::string missing_protection(const Config& config) {
  const bool lacks_tls = config.tls_certificate.empty();
  const bool lacks_authentication = config.grants.empty() && config.tls_client_ca.empty();
  return fmt::format("{}{}{}", lacks_tls ? "TLS (tls_certificate and tls_key)" : "",
                     lacks_tls && lacks_authentication ? " and " : "",
                     lacks_authentication ? "authentication (namespaces or tls_client_ca)" : "");
}

Status check_exposure(const Config& config, const std::string& address) {
  const std::string missing = missing_protection(config);
  if (missing.empty() || config.allow_insecure_listen) {
    return {};
  }
  return util::invalid("{} is beyond loopback, so listening there takes {}, or else allow_insecure_listen",
                       util::printable(address), missing);
}

Status check_listen(const Config& config) {
  if (config.listen.empty() || check_exposure(config, config.listen)) {
    return {};
  }
  SC_ASSIGN(const wire::TcpAddress parsed, wire::parse_tcp_address(config.listen));
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(parsed.host.c_str(), "0", &hints, &found) != 0) {
    return {};  // listening will fail, and say why
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    if (!is_loopback(*each)) {
      return check_exposure(config, config.listen);
    }
  }
  return {};
}

}  // namespace statecache::daemon
