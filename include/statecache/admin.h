// The daemon's admin socket. docs/admin.md lists the commands.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "statecache/error.h"

namespace statecache {

struct AdminOptions {
  std::string socket;                          // empty: STATECACHE_ADMIN_SOCKET, or else the daemon's default
  std::chrono::milliseconds timeout{600'000};  // verify and snapshot read the whole store
};

// Sends one command line on a connection of its own, and returns the answer: one JSON object, with
// "ok" true or false. An Error means that no answer came. Safe to call from any thread.
Result<std::string> admin_command(std::string_view line, const AdminOptions& options = {});

}  // namespace statecache
