#include "remote/s3/address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <optional>

#include "util/fail.h"
#include "util/text.h"
#include "util/text_file.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::s3 {
namespace {

constexpr size_t kMaxUrlBytes = 4096;

using IpAddress = std::array<uint8_t, 16>;  // IPv4 is mapped into IPv6

std::optional<IpAddress> parse_ip(std::string_view host) {
  const bool is_ipv6 = host.starts_with('[') && host.ends_with(']');
  const std::string text =
      is_ipv6 ? std::string(host.substr(1, host.size() - 2)) : "::ffff:" + std::string(host);
  IpAddress address{};
  const bool is_valid = (is_ipv6 || host.find('.') != std::string_view::npos) &&
                        ::inet_pton(AF_INET6, text.c_str(), address.data()) == 1;
  return is_valid ? std::optional(address) : std::nullopt;
}

// `bits` counts from the start of the IPv6 form.
bool lies_in(std::string_view host, std::string_view network, size_t bits = 128) {
  const auto address = parse_ip(host);
  const auto first = parse_ip(network);
  for (size_t bit = 0; address && first && bit < bits; ++bit) {
    if ((((*address)[bit / 8] ^ (*first)[bit / 8]) & (0x80 >> bit % 8)) != 0) {
      return false;
    }
  }
  return address && first;
}

}  // namespace

bool is_made_of(std::string_view text, std::string_view punctuation) {
  return std::ranges::all_of(text, [&](char c) {
    return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') ||
           punctuation.find(c) != std::string_view::npos;
  });
}

Result<std::string> parse_endpoint(std::string_view text) {
  text = util::trim(text);
  text = text.substr(0, text.find_last_not_of('/') + 1);
  const std::string lower = util::to_lower(text);
  const size_t host = lower.starts_with("https://") ? 8 : lower.starts_with("http://") ? 7 : 0;
  if (host == 0 || text.size() == host || !is_made_of(text.substr(host), "-._:[]")) {
    return util::invalid("expected https://HOST[:PORT] or http://HOST[:PORT], with no path or user");
  }
  const size_t colon = text.find_last_of(":]");
  if (colon >= host && text[colon] == ':' &&
      (colon == host || !util::parse_count(text.substr(colon + 1), 1, UINT16_MAX))) {
    return util::invalid("expected a host, and after it a port from 1 to {}", UINT16_MAX);
  }
  return lower;
}

Result<HttpUrl> parse_http_url(std::string_view text) {
  const size_t scheme = text.find("://");
  const size_t path = scheme == std::string_view::npos ? scheme : text.find('/', scheme + 3);
  const auto origin = parse_endpoint(text.substr(0, path));
  const std::string_view target = path == std::string_view::npos ? "/" : text.substr(path);
  if (!origin || text.size() > kMaxUrlBytes || !is_made_of(target, "-._~/?%&=+:,;@!$*")) {
    return util::invalid("expected http[s]://HOST[:PORT][/PATH], with no user and at most {} characters",
                         kMaxUrlBytes);
  }
  return HttpUrl{*origin, std::string(target)};
}

std::string_view host_of(std::string_view origin) {
  origin.remove_prefix(origin.find("://") + 3);
  const size_t colon = origin.find_last_of(":]");
  return colon != std::string_view::npos && origin[colon] == ':' ? origin.substr(0, colon) : origin;
}

std::string_view authority_of(std::string_view origin) {
  const bool has_default_port = origin.ends_with(origin.starts_with("https:") ? ":443" : ":80");
  return has_default_port ? host_of(origin) : origin.substr(origin.find("://") + 3);
}

bool is_ip_address(std::string_view host) {
  return parse_ip(host).has_value();
}

bool is_container_host(std::string_view host) {
  return host == "localhost" || lies_in(host, "127.0.0.0", 96 + 8) || lies_in(host, "[::1]") ||
         lies_in(host, "169.254.170.2") || lies_in(host, "169.254.170.23") || lies_in(host, "[fd00:ec2::23]");
}

}  // namespace statecache::s3
