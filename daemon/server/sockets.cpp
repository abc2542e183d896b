#include "daemon/server/sockets.h"

#include <systemd/sd-daemon.h>

#include "daemon/config/listen_policy.h"
#include "protocol/address.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::daemon {
namespace {

// Empty if there is none of that kind.
std::string address_of(const std::vector<Listener>& listeners, bool is_unix) {
  const auto found = std::ranges::find(listeners, is_unix, &Listener::is_unix);
  return found == listeners.end() ? "" : found->address();
}

// The TCP address that needs the most protection: one beyond loopback, if there is one. Empty without TCP.
std::string exposed_address(const std::vector<Listener>& listeners) {
  const auto found = std::ranges::find_if(
      listeners, [](const Listener& each) { return !each.is_unix() && !is_loopback(each.address()); });
  return found == listeners.end() ? address_of(listeners, false) : found->address();
}

Status add(std::vector<Listener>& listeners, Result<Listener> listener) {
  if (!listener) {
    return listener.error();
  }
  listeners.push_back(*std::move(listener));
  return {};
}

// A socket unit names its sockets "data", "admin" or "metrics". Without a name, the path decides.
Status inherit(const Config& config, Sockets& sockets) {
  char** raw_names = nullptr;
  const int count = ::sd_listen_fds_with_names(0, &raw_names);
  std::vector<std::string> names;
  for (int i = 0; i < count; ++i) {
    names.emplace_back(raw_names[i]);
    std::free(raw_names[i]);
  }
  std::free(raw_names);
  for (int i = 0; i < count; ++i) {
    SC_ASSIGN(Listener listener, Listener::inherit(util::UniqueFd(SD_LISTEN_FDS_START + i)));
    const bool is_admin = names[i] == "admin" || listener.address() == config.admin_socket;
    if (is_admin && !listener.is_unix()) {
      return Error{ErrorCode::InvalidArgument, "the inherited admin socket isn't a Unix socket"};
    }
    (is_admin                ? sockets.admin
     : names[i] == "metrics" ? sockets.http
                             : sockets.data)
        .push_back(std::move(listener));
  }
  return {};
}

}  // namespace

Result<Sockets> Sockets::prepare(const Config& config) {
  Sockets sockets;
  SC_TRY(inherit(config, sockets));
  if (const std::string exposed = exposed_address(sockets.data); !exposed.empty()) {
    SC_TRY(check_listen_policy(config, exposed));
  } else {
    SC_TRY(check_listen(config));
  }
  if (address_of(sockets.data, true).empty()) {
    SC_TRY(Listener::check_path_is_free(config.socket));
  }
  if (sockets.admin.empty()) {
    SC_TRY(Listener::check_path_is_free(config.admin_socket));
  }
  if (sockets.http.empty() && !config.metrics_listen.empty()) {
    SC_TRY(add(sockets.http, Listener::on_tcp(config.metrics_listen)));
  }
  return sockets;
}

Status Sockets::open(const Config& config) {
  if (address_of(data, false).empty() && !config.listen.empty()) {
    SC_TRY(add(data, Listener::on_tcp(config.listen)));
  }
  if (address_of(data, true).empty()) {
    SC_TRY(add(data, Listener::on_path(config.socket, config.socket_mode, config.socket_group)));
  }
  if (admin.empty()) {
    SC_TRY(add(admin, Listener::on_path(config.admin_socket, 0600, "")));
  }
  // Again, since a host's name may resolve differently by now.
  if (const std::string exposed = exposed_address(data); !exposed.empty()) {
    SC_TRY(check_listen_policy(config, exposed));
    if (const std::string missing = missing_protection(config, exposed); !missing.empty()) {
      log::warning("serving {} without {}", exposed, missing);
    }
  }
  return {};
}

Addresses Sockets::addresses() const {
  return {address_of(data, true), address_of(admin, true), address_of(data, false), address_of(http, false),
          exposed_address(data)};
}

}  // namespace statecache::daemon
