#include "packaging/help/program.h"

#include <algorithm>
#include <array>
#include <string_view>

namespace statecache::help {

bool Parameter::takes_path() const {
  constexpr std::array<std::string_view, 6> kPaths = {"FILE", "DIR", "PATH", "ADDRESS", "MANIFEST", "MODEL"};
  return std::ranges::find(kPaths, placeholder) != kPaths.end();
}

std::string Command::name() const {
  return path.substr(path.rfind(' ') + 1);
}

bool Command::takes_path() const {
  return std::ranges::any_of(positionals, &Parameter::takes_path);
}

std::vector<std::string> Program::names() const {
  std::vector<std::string> all = {name};
  for (const Alias& alias : aliases) {
    all.push_back(alias.name);
  }
  return all;
}

std::vector<Command> Program::all_commands() const {
  std::vector<Command> all = {root};
  all.insert(all.end(), commands.begin(), commands.end());
  return all;
}

std::vector<Command> Program::subcommands_of(const Command& command) const {
  const std::string prefix = command.path.empty() ? "" : command.path + " ";
  std::vector<Command> found;
  for (const Command& other : commands) {
    if (other.path == prefix + other.name()) {
      found.push_back(other);
    }
  }
  return found;
}

std::vector<Parameter> Program::flags_of(const Command& command) const {
  std::vector<Parameter> flags = root.flags;
  if (!command.path.empty()) {
    flags.insert(flags.end(), command.flags.begin(), command.flags.end());
  }
  return flags;
}

}  // namespace statecache::help
