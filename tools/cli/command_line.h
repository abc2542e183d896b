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

// `words` are without the program's name.
Result<Invocation> parse_command_line(std::span<const std::string> words);

}  // namespace statecache::cli
