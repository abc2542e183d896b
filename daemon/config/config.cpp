#include "daemon/config/config.h"

#include <fmt/ranges.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <span>
#include <vector>

#include "daemon/config/config_file.h"
#include "daemon/config/disks.h"
#include "daemon/config/namespace_config.h"
#include "protocol/address.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::daemon {
namespace {

// Empty if the user has none.
std::string home_directory() {
  if (std::string home = protocol::environment("HOME"); home.starts_with('/')) {
    return home;
  }
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> buffer{};
  ::getpwuid_r(::geteuid(), &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr && entry.pw_dir[0] == '/' ? entry.pw_dir : "";
}

std::string default_data_dir() {
  // The XDG specification says to ignore a relative path.
  if (const std::string cache = protocol::environment("XDG_CACHE_HOME"); cache.starts_with('/')) {
    return cache + "/statecache/store";
  }
  const std::string home = home_directory();
  // System users often have a home that doesn't exist or isn't theirs.
  const bool usable = ::access((home + "/.cache").c_str(), W_OK) == 0 || ::access(home.c_str(), W_OK) == 0;
  return !home.empty() && usable ? home + "/.cache/statecache/store" : fallback_data_parent() + "/store";
}

Status apply_file(const ConfigSources& sources, Config& config) {
  const std::string& file = sources.file;
  SC_ASSIGN(const std::vector<ConfigLine> lines, read_config_file(file));
  for (const ConfigLine& line : lines) {
    if (util::to_lower(line.key) == "namespaces") {
      if (const Status applied = sources.skips_namespaces ? Status() : apply_namespaces(file, line, config);
          !applied) {
        return util::invalid("{}, line {}", util::printable(file), applied.error().message);
      }
      continue;
    }
    const auto apply = [&]() -> Status {
      SC_ASSIGN(const Setting* setting, find_setting(line.key));
      if (config.origins.contains(setting->key)) {
        return util::invalid("{} is set twice", setting->key);
      }
      const bool is_list = setting->is_list() && line.is_list;
      std::vector<std::string> values;
      for (const ConfigLine& item : is_list ? std::span(line.children) : std::span(&line, 1)) {
        if (!item.value) {
          return util::invalid("{} {} a table, a list or a date; expected a string or a number", setting->key,
                               is_list ? "holds" : "is");
        }
        const bool is_path = setting->placeholder == "PATH" || setting->placeholder == "DIR" ||
                             (setting->placeholder == "FILE" && !is_off(*item.value));
        values.push_back(is_path ? path_in_file(file, *item.value) : *item.value);
      }
      return apply_setting(*setting, setting->key, fmt::to_string(fmt::join(values, "\n")), "file", config);
    };
    if (const Status applied = apply(); !applied) {
      return util::invalid("{}, line {}: {}", util::printable(file), line.number, applied.error().message);
    }
  }
  return {};
}

Status complete_peers(Config& config) {
  peers::Settings& peers = config.tier.peers;
  peers.certificate = config.tls_certificate;
  peers.key = config.tls_key;
  peers.client_ca = config.tls_client_ca;
  if (!peers.is_on()) {
    return {};
  }
  if (peers.secret_file.empty()) {
    return util::invalid(
        "directory needs directory_secret_file, with the same secret on every daemon; `openssl rand -hex 32` "
        "makes one");
  }
  if (peers.networks.empty()) {
    return util::invalid(
        "directory needs peer_networks, the addresses that this daemon may connect to, such as 10.0.0.0/8");
  }
  if (!peers.address.empty() && config.listen.empty()) {
    return util::invalid("peer_address needs listen");
  }
  if (!peers.has_tls() && !peers.networks.are_loopback() && !config.allow_insecure_listen) {
    return util::invalid(
        "peer_networks goes beyond loopback, so pulling from peers takes TLS (peer_ca), or else "
        "allow_insecure_listen");
  }
  return {};
}

}  // namespace

std::string path_in_file(const std::string& file, const std::string& path) {
  if (path.starts_with("~/")) {
    return home_directory() + path.substr(1);
  }
  return path.empty() ? path : (std::filesystem::path(file).parent_path() / path).string();
}

std::string fallback_data_parent() {
  return fmt::format("/var/tmp/statecache-{}", ::geteuid());
}

std::string Setting::flag() const {
  std::string name = "--" + std::string(key);
  std::ranges::replace(name, '_', '-');
  return name;
}

std::string Setting::variable() const {
  std::string name = "STATECACHE_" + std::string(key);
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  return name;
}

Result<const Setting*> find_setting(std::string_view key) {
  std::string wanted = util::to_lower(key);
  std::ranges::replace(wanted, '-', '_');
  std::vector<std::string_view> keys;
  for (const Setting& setting : settings()) {
    if (setting.key == wanted) {
      return &setting;
    }
    keys.push_back(setting.key);
  }
  if (wanted == "namespaces") {
    return util::invalid("namespaces are set only by tables in the config file");
  }
  keys.emplace_back("namespaces");
  return util::invalid("unknown setting {}{}", util::quote(key), util::suggestion(wanted, keys));
}

Status apply_setting(const Setting& setting, std::string_view name, std::string_view text,
                     std::string_view origin, Config& config) {
  if (const Status parsed = setting.parse(text, config); !parsed) {
    const bool has_password = setting.placeholder == "URL" && text.find('@') != std::string_view::npos;
    return util::invalid("{} is {}: {}", name, util::quote(has_password ? "...@..." : text),
                         parsed.error().message);
  }
  config.origins[std::string(setting.key)] = origin;
  return {};
}

Status complete_config(Config& config) {
  SC_TRY(resolve_capacities(config));
  if (config.tls_certificate.empty() != config.tls_key.empty()) {
    return util::invalid("tls_certificate and tls_key must be set together");
  }
  if (!config.tls_client_ca.empty() && config.tls_certificate.empty()) {
    return util::invalid("tls_client_ca needs tls_certificate and tls_key");
  }
  SC_TRY(complete_peers(config));
  uint64_t unreserved_bytes = config.store.capacity_bytes;
  for (const auto& [name, quota] : config.store.namespaces) {
    if (quota.reserved_bytes > unreserved_bytes) {
      return util::invalid("the namespaces' reserved shares add up to more than the capacity of {}",
                           util::exact_size(config.store.capacity_bytes));
    }
    unreserved_bytes -= quota.reserved_bytes;
  }
  return {};
}

Result<Config> load_config(const ConfigSources& sources) {
  Config config{.directories = {{default_data_dir()}},
                .socket = protocol::default_socket(),
                .admin_socket = protocol::default_admin_socket()};
  if (!sources.file.empty()) {
    SC_TRY(apply_file(sources, config));
  }
  for (const Setting& setting : settings()) {
    if (const auto flag = sources.flags.find(setting.key); flag != sources.flags.end()) {
      SC_TRY(apply_setting(setting, setting.flag(), flag->second, "flag", config));
    } else if (const std::string value = protocol::environment(setting.variable().c_str()); !value.empty()) {
      SC_TRY(apply_setting(setting, setting.variable(), value, "environment", config));
    }
  }
  if (std::filesystem::path(config.socket).lexically_normal() ==
      std::filesystem::path(config.admin_socket).lexically_normal()) {
    return util::invalid("socket and admin_socket are both {}, expected two paths",
                         util::quote(config.socket));
  }
  SC_TRY(complete_config(config));
  return config;
}

}  // namespace statecache::daemon
