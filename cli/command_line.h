// Turns the program's arguments into a command and its values.
#pragma once

#include <span>
#include <string>

#include "cli/command.h"

namespace statecache::cli {

struct Invocation {
  const Command* command = nullptr;  // none: print `text`, which is the help or the version
  Arguments arguments;
  std::string text;
};

// The help of the command or group with that name; of the program if it is empty.
Result<std::string> help_of(std::string_view name);

// `words` are without the program's name.
Result<Invocation> parse_command_line(std::span<const std::string> words);

}  // namespace statecache::cli
