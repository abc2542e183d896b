// What a command of the CLI is. To add one, write a file in commands/ and list it in commands.cpp.
#pragma once

#include <string_view>
#include <vector>

#include "cli/arguments.h"
#include "cli/report.h"
#include "statecache/error.h"

namespace statecache::cli {

struct Parameter {
  std::string_view name;         // "--output" for a flag; a word without dashes for a positional argument
  std::string_view placeholder;  // the value's name in the help, such as "FILE"; empty for a switch
  std::string_view help;
  bool required = false;
  bool may_be_empty = false;  // otherwise an empty value, most likely an unset shell variable, is refused
};

struct Command {
  std::string_view name;  // a subcommand follows its group after a space: "manifest check"
  std::string_view summary;
  std::vector<Parameter> parameters;
  Result<Report> (*run)(const Arguments&) = nullptr;  // none for a group
};

// In the order of the help, each group before its subcommands.
const std::vector<Command>& commands();

// The flags that every command takes, before or after its name.
const std::vector<Parameter>& global_flags();

}  // namespace statecache::cli
