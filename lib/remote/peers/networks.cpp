#include "remote/peers/networks.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>

#include <algorithm>
#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>
#include <memory>

#include "util/fail.h"
#include "util/text.h"
#include "util/units.h"

namespace statecache::peers {

std::string join_address(std::string_view host, uint16_t port) {
  return host.find(':') == std::string_view::npos ? fmt::format("{}:{}", host, port)
                                                  : fmt::format("[{}]:{}", host, port);
}

std::optional<Networks::Network> Networks::Network::of_host(const std::string& host) {
  const bool is_ipv6 = host.find(':') != std::string::npos;
  Network network{.family = is_ipv6 ? AF_INET6 : AF_INET, .bits = is_ipv6 ? 128U : 32U};
  const bool is_valid = host.find('\0') == std::string::npos &&
                        ::inet_pton(network.family, host.c_str(), network.bytes.data()) == 1;
  return is_valid ? std::optional(network) : std::nullopt;
}

std::string Networks::Network::host() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return ::inet_ntop(family, bytes.data(), text.data(), text.size());
}

bool Networks::Network::contains(const Network& other) const {
  for (size_t bit = 0; bit < bits; ++bit) {
    if (((bytes[bit / 8] ^ other.bytes[bit / 8]) & (0x80U >> bit % 8)) != 0) {
      return false;
    }
  }
  return family == other.family && bits <= other.bits;
}

bool Networks::Network::is_loopback() const {
  return Network{AF_INET, {127}, 8}.contains(*this) || (bits == 128 && host() == "::1");
}

Result<Networks> Networks::parse(std::string_view text) {
  std::vector<std::string> items;
  boost::split(items, text, boost::is_any_of(", \t\r\n"));
  std::erase(items, "");
  if (items.size() > kMaxNetworks) {
    return util::invalid("expected at most {} networks", kMaxNetworks);
  }
  Networks parsed;
  for (const std::string& item : items) {
    const size_t slash = item.find('/');
    std::optional<Network> network = Network::of_host(item.substr(0, slash));
    const uint64_t max_bits = network ? network->bits : 0;
    const auto bits =
        slash == std::string::npos ? max_bits : util::parse_count(item.substr(slash + 1), 0, max_bits);
    if (!network || !bits) {
      return util::invalid("{} is neither an IP address nor a network such as 10.0.0.0/8", util::quote(item));
    }
    network->bits = *bits;
    parsed.networks_.push_back(*network);
  }
  return parsed;
}

std::string Networks::to_string() const {
  std::string text;
  for (const Network& network : networks_) {
    text += fmt::format("{}{}/{}", text.empty() ? "" : ", ", network.host(), network.bits);
  }
  return text;
}

bool Networks::are_loopback() const {
  return std::ranges::all_of(networks_, &Network::is_loopback);
}

bool Networks::contains(const std::string& host) const {
  const std::optional<Network> address = Network::of_host(host);
  return address &&
         std::ranges::any_of(networks_, [&](const Network& each) { return each.contains(*address); });
}

std::optional<std::string> Networks::own_host(bool takes_ipv6) const {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) {
    return std::nullopt;
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::optional<std::string> loopback;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    std::array<char, NI_MAXHOST> host{};
    if (each->ifa_addr == nullptr || (each->ifa_addr->sa_family == AF_INET6 && !takes_ipv6) ||
        ::getnameinfo(each->ifa_addr, sizeof(sockaddr_in6), host.data(), host.size(), nullptr, 0,
                      NI_NUMERICHOST) != 0) {
      continue;
    }
    if (const std::optional<Network> address = Network::of_host(host.data());
        address && contains(host.data())) {
      if (!address->is_loopback()) {
        return host.data();
      }
      loopback = loopback.value_or(host.data());
    }
  }
  return loopback;
}

}  // namespace statecache::peers
