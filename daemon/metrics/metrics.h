// The daemon's statistics in Prometheus's text format. Thread-safe.
#pragma once

#include <string>

#include "daemon/service.h"

namespace statecache::daemon {

// No label holds text from a client, and at most kMaxManifestSeries name a manifest.
std::string metrics_text(Service& service);

constexpr size_t kMaxManifestSeries = 16;

}  // namespace statecache::daemon
