// The daemon's three servers. Each borrows its arguments, serves on threads of its own, and when it is
// destroyed waits for the calls that are under way.
#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "daemon/server/listener.h"
#include "daemon/server/tls_identity.h"
#include "daemon/service.h"

namespace statecache::daemon {

class Server {
 public:
  virtual ~Server() = default;

  // Whether its threads still move messages. Thread-safe.
  virtual bool is_responsive() const = 0;
};

// `tls` is for the TCP listeners, and null for plain TCP.
std::unique_ptr<Server> serve_data(Service& service, std::span<const Listener> listeners, TlsIdentity* tls);
std::unique_ptr<Server> serve_admin(Service& service, std::span<const Listener> listeners);
// `service` is null until the store is open.
std::unique_ptr<Server> serve_http(const std::atomic<Service*>& service, std::span<const Listener> listeners);

}  // namespace statecache::daemon
