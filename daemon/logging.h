// Where the log goes: standard error, a line for each message. Thread-safe after start_logging().
#pragma once

#include "daemon/config/config.h"

namespace statecache::daemon {

void start_logging();
void configure_logging(const Config& config);

}  // namespace statecache::daemon
