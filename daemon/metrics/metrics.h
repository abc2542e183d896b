// The daemon's statistics in Prometheus's text format. Thread-safe.
#pragma once

#include <string>

#include "daemon/service.h"

namespace statecache::daemon {

// The number of series is bounded, whatever names and manifests the clients use.
std::string metrics_text(Service& service);

}  // namespace statecache::daemon
