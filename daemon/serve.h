// The daemon's life, from opening the store to closing it.
#pragma once

#include "daemon/config/config.h"

namespace statecache::daemon {

// For the main thread, before any other has started. Returns after SIGTERM or SIGINT.
Status serve(const ConfigSources& sources, const Config& config);

}  // namespace statecache::daemon
