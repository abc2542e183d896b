// The proxy's two pages about itself. Thread-safe.
#pragma once

#include "llama/proxy/daemon_link.h"
#include "llama/proxy/pool.h"

namespace statecache::proxy {

// GET /statecache.
std::string status_page(Pool& pool, DaemonLink& daemon, const Counters& counters);

// GET /metrics: each replica's under its number, and the proxy's own. A server's refusal of the client's
// credentials is passed on.
Response metrics_page(const Request& request, Pool& pool, DaemonLink& daemon, const Counters& counters);

}  // namespace statecache::proxy
