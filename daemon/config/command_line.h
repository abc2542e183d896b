// Turns the daemon's arguments into what it should do. Safe to call from any thread.
#pragma once

#include <span>

#include "daemon/config/config.h"

namespace statecache::daemon {

// The first and the last paragraph of the help.
inline constexpr std::string_view kProgramSummary =
    "Caches language models' KV state, so that any replica can reuse it.";
inline constexpr std::string_view kProgramNotes =
    "Each setting is also a key of the config file (capacity) and a variable (STATECACHE_CAPACITY).\n"
    "Flags override variables, which override the file. SIGHUP reloads it; SIGTERM stops the daemon.";

// One row of the table of flags. The views point to static text.
struct Flag {
  std::string name;
  std::string_view placeholder;  // the value's name in the help, such as "FILE"; empty for a switch
  std::string_view help;
  std::string_view heading;  // its section of the help; a flag without one is hidden from users
};

// The daemon's own flags, and then one for each setting.
std::vector<Flag> flags();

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
