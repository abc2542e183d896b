// Turns the program's arguments into a command and its values. Safe to call from any thread.
#pragma once

#include <span>
#include <string>

#include "cli/command.h"

namespace statecache::cli {

// The first and the last paragraph of the help.
inline constexpr std::string_view kProgramSummary =
    "Stores and fetches language models' KV state, and operates statecached.";
inline constexpr std::string_view kProgramNotes =
    "Exit status:\n"
    "  0  The command succeeded, or the lookup was a hit.\n"
    "  1  The lookup missed, the manifests differ, warm left a prompt unstored, or fsck found faults.\n"
    "  2  The arguments or the input were invalid.\n"
    "  3  The daemon was unreachable, refused or failed, or the output couldn't be written.";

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
