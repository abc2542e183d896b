// How a daemon finds the directory and its peers. docs/peers.md describes them. Plain values.
#pragma once

#include <chrono>

#include "remote/peers/networks.h"

namespace statecache::peers {

// valkey://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], or valkeys:// for TLS.
struct DirectoryUrl {
  bool has_tls = false;
  std::string user;
  std::string password;
  std::string host;  // empty for no directory
  uint16_t port = 6379;
  uint64_t database = 0;

  // No error shows the password.
  static Result<DirectoryUrl> parse(std::string_view text);
  // With stars for the password.
  std::string to_string() const;
};

// A path or a name is empty where the user left it out.
struct Settings {
  DirectoryUrl directory;
  std::string directory_ca;
  std::string secret_file;
  Networks networks;
  std::string address;  // that is announced
  std::string ca;
  std::string tls_name;
  std::string token_file;
  std::chrono::milliseconds lookup_timeout{1000};
  uint64_t min_tokens = 64;
  uint64_t max_exports = 4;
  // The daemon's own, which it shows to its peers and the directory if they ask.
  std::string certificate;
  std::string key;
  std::string client_ca;

  bool is_on() const { return !directory.host.empty(); }
  bool has_tls() const { return !ca.empty() || !certificate.empty(); }
};

// Whether the secret, the token and the authorities can be read, and a given address is allowed.
Status check_settings(const Settings& settings);

// Where peers reach a daemon that listens on that numeric address. Empty if it listens nowhere.
Result<std::string> own_address(const Settings& settings, const std::string& listen);

}  // namespace statecache::peers
