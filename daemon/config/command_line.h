// Turns the daemon's arguments into what it should do.
#pragma once

#include <span>

#include "daemon/config/config.h"

namespace statecache::daemon {

struct Invocation {
  enum class Action { Serve, Print, CheckConfig, CheckStore, RepairStore };

  Action action = Action::Serve;
  std::string text;  // the help or the version
  ConfigSources sources;
  bool as_json = false;
};

// `words` are without the program's name.
Result<Invocation> parse_command_line(std::span<const std::string> words);

}  // namespace statecache::daemon
