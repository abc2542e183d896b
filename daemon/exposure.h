// Keeps the daemon from serving a network without TLS and authentication. Safe to call from any thread.
#pragma once

#include "daemon/config.h"

namespace statecache::daemon {

// What the config lacks for listening beyond loopback, in words. Empty if nothing.
std::string missing_protection(const Config& config);

// For an address that is beyond loopback.
Status check_exposure(const Config& config, const std::string& address);

// The same for `listen`, if it is beyond loopback. It resolves the host, and binds nothing.
Status check_listen(const Config& config);

}  // namespace statecache::daemon
