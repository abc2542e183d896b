#include "remote/peers/settings.h"

#include <charconv>

#include "client/tls_connector.h"
#include "protocol/address.h"
#include "protocol/credential_file.h"
#include "remote/peers/fleet_key.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::peers {
namespace {

constexpr size_t npos = std::string_view::npos;  // NOLINT(readability-identifier-naming)

Result<std::string> percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t percent = text.find('%'); percent != npos; percent = text.find('%')) {
    const std::string_view digits = text.substr(percent + 1, 2);
    uint8_t byte = 0;
    if (digits.size() != 2 || std::from_chars(digits.begin(), digits.end(), byte, 16).ptr != digits.end()) {
      return util::invalid("a % in the user or the password must be written as %25");
    }
    decoded.append(text.substr(0, percent)).push_back(static_cast<char>(byte));
    text.remove_prefix(percent + 3);
  }
  return decoded.append(text);
}

}  // namespace

Result<DirectoryUrl> DirectoryUrl::parse(std::string_view text) {
  const size_t scheme_end = text.find("://");
  const std::string scheme = scheme_end == npos ? "" : util::to_lower(text.substr(0, scheme_end));
  DirectoryUrl url{.has_tls = scheme == "valkeys" || scheme == "rediss"};
  if (!url.has_tls && scheme != "valkey" && scheme != "redis") {
    return util::invalid("expected valkey://HOST:PORT, or valkeys://HOST:PORT for TLS");
  }
  text.remove_prefix(scheme_end + 3);
  if (const size_t at = text.rfind('@'); at != npos) {
    // As in valkey-cli, a single word is the password.
    const size_t colon = text.substr(0, at).find(':');
    SC_ASSIGN(url.user, percent_decoded(colon == npos ? "" : text.substr(0, colon)));
    SC_ASSIGN(url.password, percent_decoded(text.substr(0, at).substr(colon == npos ? 0 : colon + 1)));
    text.remove_prefix(at + 1);
  }
  if (text.find_first_of("?#, \t") != npos) {
    return util::invalid("expected one host, with no options after it");
  }
  if (const size_t slash = text.find('/'); slash != npos) {
    const auto database =
        slash + 1 == text.size() ? uint64_t{0} : util::parse_count(text.substr(slash + 1), 0, INT32_MAX);
    if (!database) {
      return util::invalid("expected the number of a database after the slash");
    }
    url.database = *database;
    text = text.substr(0, slash);
  }
  const bool has_port = text.find(':') != npos && !text.ends_with(']');
  SC_ASSIGN(protocol::TcpAddress address,
            protocol::parse_tcp_address(has_port ? std::string(text) : fmt::format("{}:{}", text, url.port)));
  url.host = std::move(address.host);
  url.port = address.port;
  return url;
}

std::string DirectoryUrl::to_string() const {
  return fmt::format("{}://{}{}{}", has_tls ? "valkeys" : "valkey", password.empty() ? "" : user + ":***@",
                     join_address(host, port), database == 0 ? "" : fmt::format("/{}", database));
}

Status check_settings(const Settings& settings) {
  SC_TRY(FleetKey::read(settings.secret_file));
  SC_TRY(own_address(settings, settings.address));
  if (const auto token =
          settings.token_file.empty() ? std::string() : protocol::read_token(settings.token_file);
      !token) {
    return util::invalid("peer_token_file: {}", token.error().message);
  }
  for (const auto& [key, path] :
       {std::pair("directory_ca", settings.directory_ca), std::pair("peer_ca", settings.ca)}) {
    if (path.empty()) {
      continue;
    }
    if (const auto session = client::TlsConnector(path, "", "").begin("localhost"); !session) {
      return util::invalid("{}: {}", key, session.error().message);
    }
  }
  return {};
}

Result<std::string> own_address(const Settings& settings, const std::string& listen) {
  if (listen.empty()) {
    return std::string();
  }
  SC_ASSIGN(protocol::TcpAddress own,
            protocol::parse_tcp_address(settings.address.empty() ? listen : settings.address));
  if (own.host == "0.0.0.0" || own.host == "::") {
    own.host = settings.networks.own_host(own.host == "::").value_or(own.host);
  }
  if (!settings.networks.contains(own.host) || own.host == "0.0.0.0" || own.host == "::") {
    return util::invalid(
        "peers couldn't reach this daemon: it has no address within peer_networks ({}) at {}; change listen, "
        "peer_address or peer_networks",
        settings.networks.to_string(), util::quote(join_address(own.host, own.port)));
  }
  return join_address(own.host, own.port);
}

}  // namespace statecache::peers
