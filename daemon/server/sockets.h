// Every socket that the daemon listens on, from the service manager or from the settings. For one thread.
#pragma once

#include "daemon/server/listener.h"
#include "daemon/service.h"

namespace statecache::daemon {

struct Sockets {
  std::vector<Listener> data;
  std::vector<Listener> admin;
  std::vector<Listener> http;

  // Takes the inherited ones, opens the HTTP port, and checks that the paths are free.
  static Result<Sockets> prepare(const Config& config);
  // Opens the rest, once there is a store to serve.
  Status open(const Config& config);

  Addresses addresses() const;
};

}  // namespace statecache::daemon
