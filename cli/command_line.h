// Turns the program's arguments into a command and its values. Safe to call from any thread.
#pragma once

#include <span>
#include <string>

#include "cli/command.h"

namespace statecache::cli {

// The first and the last paragraph of the help.
inline constexpr std::string_view kProgramSummary =
    "Stores and fetches what a language model computed for a prompt.";
inline constexpr std::string_view kProgramNotes =
    "Exit status: 0 done or hit, 1 miss, manifests differ or fsck found faults,\n"
    "2 bad usage or input, 3 the daemon is unreachable, refused or failed.";

struct Invocation {
  const Command* command = nullptr;  // none: print `text`, which is the help or the version
  Arguments arguments;
  std::string text;
};

// The help of the command or group with that name; of the program if it is empty.
Result<std::string> help_of(std::string_view name);
// The text beside a flag or a positional argument in the help.
std::string help_of(const Parameter& parameter);

// `words` are without the program's name.
Result<Invocation> parse_command_line(std::span<const std::string> words);

}  // namespace statecache::cli
