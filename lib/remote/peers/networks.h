// The addresses that a daemon may connect to on the directory's word. A plain value.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "statecache/error.h"

namespace statecache::peers {

// With brackets around an IPv6 address.
std::string join_address(std::string_view host, uint16_t port);

class Networks {
 public:
  static constexpr size_t kMaxNetworks = 256;

  // Addresses, or networks such as 10.0.0.0/8, between commas or white space.
  static Result<Networks> parse(std::string_view text);
  std::string to_string() const;

  bool empty() const { return networks_.empty(); }
  bool are_loopback() const;
  // False for a name, since what that resolves to could change.
  bool contains(const std::string& host) const;
  // One of this machine's addresses among them, and a loopback address only if there is no other.
  std::optional<std::string> own_host(bool takes_ipv6) const;

 private:
  struct Network {
    int family = 0;
    std::array<uint8_t, 16> bytes{};
    size_t bits = 0;

    static std::optional<Network> of_host(const std::string& host);
    std::string host() const;
    bool contains(const Network& other) const;
    bool is_loopback() const;
  };

  std::vector<Network> networks_;
};

}  // namespace statecache::peers
