// Each script first finds the command among the words typed so far, and then offers what that command takes.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "packaging/help/formats.h"

namespace statecache::help {
namespace {

constexpr std::string_view kBashScript = R"sh(_{program}() {{
  local word command= flags= commands= with_path= with_text= has_files=
  local current=${{COMP_WORDS[COMP_CWORD]}} previous=${{COMP_WORDS[COMP_CWORD - 1]}}
  [[ $current == = ]] && current=
  [[ $previous == = ]] && previous=${{COMP_WORDS[COMP_CWORD - 2]}}
  for word in "${{COMP_WORDS[@]:1:COMP_CWORD - 1}}"; do
    word=${{command:+$command }}$word
    [[ {paths} == *"|$word|"* ]] && command=$word
  done
  case $command in
{cases}  esac
  COMPREPLY=()
  if [[ "$with_text " == *" $previous "* ]]; then
    return
  elif [[ "$with_path " == *" $previous "* || ($has_files == 1 && $current != -*) ]]; then
    compopt -o filenames 2>/dev/null
    mapfile -t COMPREPLY < <(compgen -f -- "$current")
  else
    [[ $current == -* || -z $commands ]] && commands=$flags
    mapfile -t COMPREPLY < <(compgen -W "$commands" -- "$current")
  fi
}}
complete -F _{program} {names}
)sh";

constexpr std::string_view kZshScript = R"sh(#compdef {names}
local word command=
local -a flags commands rest
for word in "${{(@)words[2,CURRENT - 1]}}"; do
  word="${{command:+$command }}$word"
  [[ {paths} == *"|$word|"* ]] && command=$word
done
case $command in
{cases}esac
(($#commands)) && rest=('*:command:{{_describe command commands}}')
_arguments $flags $rest
)sh";

constexpr std::string_view kFishScript = R"sh(function __{program}_is_at
    set -l found
    for word in (commandline -opc)[2..]
        contains -- "$(string join ' ' -- $found $word)" (string split -n '|' {paths})
        and set -a found $word
    end
    test "$found" = "$argv"
end
complete -c {program} -f
{rules})sh";

// As one word, in any of the three shells.
std::string shell_word(std::string_view text) {
  std::string word = "'";
  for (const char letter : text) {
    word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  }
  return word + "'";
}

// Every command between bars, such as '|put|manifest|manifest check|'.
std::string paths_of(const Program& program) {
  std::string paths = "|";
  for (const Command& command : program.commands) {
    paths += command.path + "|";
  }
  return shell_word(paths);
}

// Escapes the characters that separate the fields of an option for zsh's _arguments.
std::string zsh_field(std::string_view text) {
  std::string field;
  for (const char letter : text) {
    if (std::string_view("\\[]:").find(letter) != std::string_view::npos) {
      field += '\\';
    }
    field += letter;
  }
  return field;
}

std::string zsh_option(const Parameter& flag) {
  if (flag.placeholder.empty()) {
    return fmt::format("{}[{}]", flag.name, zsh_field(flag.help));
  }
  return fmt::format("{}=[{}]:{}:{}", flag.name, zsh_field(flag.help), zsh_field(flag.placeholder),
                     flag.takes_path() ? "_files" : " ");
}

std::string fish_option(const Parameter& flag) {
  std::string option = "-l " + flag.name.substr(2);
  if (!flag.placeholder.empty()) {
    option += flag.takes_path() ? " -r -F" : " -x";
  }
  return option + " -d " + shell_word(flag.help);
}

}  // namespace

std::string bash_completion(const Program& program) {
  std::string cases;
  for (const Command& command : program.all_commands()) {
    std::string subcommands;
    for (const Command& subcommand : program.subcommands_of(command)) {
      subcommands += " " + subcommand.name();
    }
    std::string flags;
    std::string with_path;
    std::string with_text;
    for (const Parameter& flag : program.flags_of(command)) {
      flags += " " + flag.name;
      if (!flag.placeholder.empty()) {
        (flag.takes_path() ? with_path : with_text) += " " + flag.name;
      }
    }
    cases += fmt::format(
        "    {})\n      flags={} commands={}\n      with_path={} with_text={} has_files={:d} ;;\n",
        shell_word(command.path), shell_word(flags), shell_word(subcommands), shell_word(with_path),
        shell_word(with_text), command.takes_path());
  }
  return fmt::format(kBashScript, fmt::arg("program", program.name), fmt::arg("paths", paths_of(program)),
                     fmt::arg("cases", cases), fmt::arg("names", fmt::join(program.names(), " ")));
}

std::string zsh_completion(const Program& program) {
  std::string cases;
  for (const Command& command : program.all_commands()) {
    cases += fmt::format("  {})\n", shell_word(command.path));
    for (const Parameter& flag : program.flags_of(command)) {
      cases += fmt::format("    flags+=({})\n", shell_word(zsh_option(flag)));
    }
    for (const Command& subcommand : program.subcommands_of(command)) {
      cases += fmt::format("    commands+=({})\n", shell_word(subcommand.name() + ":" + subcommand.summary));
    }
    cases += fmt::format("    rest=('*:argument:{}') ;;\n", command.takes_path() ? "_files" : "()");
  }
  return fmt::format(kZshScript, fmt::arg("names", fmt::join(program.names(), " ")),
                     fmt::arg("paths", paths_of(program)), fmt::arg("cases", cases));
}

std::string fish_completion(const Program& program) {
  const std::string everywhere = "complete -c " + program.name;
  std::string rules;
  for (const Command& command : program.all_commands()) {
    const std::string here =
        everywhere + " -n " + shell_word(fmt::format("__{}_is_at {}", program.name, command.path));
    if (command.takes_path()) {
      rules += here + " -F\n";
    }
    for (const Parameter& flag : command.flags) {
      rules += fmt::format("{} {}\n", command.path.empty() ? everywhere : here, fish_option(flag));
    }
    for (const Command& subcommand : program.subcommands_of(command)) {
      rules += fmt::format("{} -a {} -d {}\n", here, subcommand.name(), shell_word(subcommand.summary));
    }
  }
  return fmt::format(kFishScript, fmt::arg("program", program.name), fmt::arg("paths", paths_of(program)),
                     fmt::arg("rules", rules));
}

}  // namespace statecache::help
