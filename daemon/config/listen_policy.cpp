#include "daemon/config/listen_policy.h"

#include <netdb.h>

#include <array>
#include <memory>

#include "protocol/address.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::daemon {

bool is_loopback(std::string_view address) {
  return address.starts_with("127.") || address.starts_with("[::1]:");
}

std::string missing_protection(const Config& config, std::string_view address) {
  const bool lacks_tls = config.tls_certificate.empty() && !is_loopback(address);
  const bool lacks_authentication = config.grants.empty() && config.tls_client_ca.empty();
  return fmt::format(
      "{}{}{}", lacks_tls ? "TLS (tls_certificate and tls_key)" : "",
      lacks_tls && lacks_authentication ? " and " : "",
      lacks_authentication ? "authentication (a [namespaces.NAME] table with tokens, or tls_client_ca)" : "");
}

Status check_listen_policy(const Config& config, std::string_view address) {
  const std::string missing = missing_protection(config, address);
  if (missing.empty() || config.allow_insecure_listen) {
    return {};
  }
  return util::invalid("{} is {}, so listening there takes {}, or else allow_insecure_listen", address,
                       is_loopback(address) ? "open to every user of this machine" : "beyond loopback",
                       missing);
}

Status check_listen(const Config& config) {
  if (config.listen.empty() || config.allow_insecure_listen) {
    return {};
  }
  SC_ASSIGN(const protocol::TcpAddress parsed, protocol::parse_tcp_address(config.listen));
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(parsed.host.c_str(), "0", &hints, &found) != 0) {
    return {};  // listening will fail, and say why
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    std::array<char, NI_MAXHOST> host{};
    ::getnameinfo(each->ai_addr, each->ai_addrlen, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
    const std::string name = each->ai_family == AF_INET6 ? fmt::format("[{}]", host.data()) : host.data();
    SC_TRY(check_listen_policy(config, fmt::format("{}:{}", name, parsed.port)));
  }
  return {};
}

}  // namespace statecache::daemon
