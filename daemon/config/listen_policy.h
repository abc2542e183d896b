// Keeps the daemon from serving TCP without authentication, or a network without TLS. Safe to call from any
// thread.
#pragma once

#include "daemon/config/config.h"

namespace statecache::daemon {

// Here and below, `address` is a numeric HOST:PORT, as a listener gives it.
bool is_loopback(std::string_view address);

// What the config lacks for listening there, in words. Empty if nothing.
std::string missing_protection(const Config& config, std::string_view address);

// Fails if anything is missing, unless the config allows that.
Status check_listen_policy(const Config& config, std::string_view address);

// The same for `listen`. It resolves the host, and binds nothing.
Status check_listen(const Config& config);

}  // namespace statecache::daemon
