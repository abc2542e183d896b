// A program's commands and flags, in the form that the man page and the completions are made from. These are
// plain values that own their text, and any thread may read them.
#pragma once

#include <string>
#include <vector>

namespace statecache::help {

// A flag or a positional argument.
struct Parameter {
  std::string name;         // "--output" for a flag
  std::string placeholder;  // the value's name, such as "FILE"; empty for a switch
  std::string help;
  std::string short_name;  // such as "-h"; most flags have none

  // Whether a shell should offer file names for the value.
  bool takes_path() const;
};

struct Command {
  std::string path;  // the words after the program's name, such as "manifest check"; empty for the program
  std::string summary;
  std::vector<Parameter> positionals;
  std::vector<Parameter> flags;

  std::string name() const;  // the last word of the path
  bool takes_path() const;   // as a positional argument
};

// Another name under which the program is installed.
struct Alias {
  std::string name;
  std::string description;  // the rest of a sentence that starts with the name
};

struct Program {
  std::string name;
  int man_section = 1;
  std::string notes;
  std::string see_also;  // another man page, such as "statecached (8)"
  std::vector<Alias> aliases;
  Command root;                   // its flags go with every command
  std::vector<Command> commands;  // each group comes before its subcommands

  std::vector<std::string> names() const;     // its own, and then its aliases
  std::vector<Command> all_commands() const;  // the root, and then the others
  std::vector<Command> subcommands_of(const Command& command) const;
  std::vector<Parameter> flags_of(const Command& command) const;  // the root's, and then its own
};

}  // namespace statecache::help
