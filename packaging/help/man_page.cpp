#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "packaging/help/formats.h"

namespace statecache::help {
namespace {

// One line of literal text. The leading \& keeps roff from reading a first dot as a request.
std::string roff(std::string_view text) {
  std::string escaped = "\\&";
  for (const char letter : text) {
    switch (letter) {
      case '\\':
        escaped += "\\e";
        break;
      case '-':
        escaped += "\\-";
        break;
      case '\'':
        escaped += "\\(aq";
        break;
      case '\n':
        escaped += ' ';
        break;
      default:
        escaped += letter;
    }
  }
  return escaped;
}

std::string usage_of(const Program& program, const Command& command) {
  std::string usage = program.name + (command.path.empty() ? "" : " ") + command.path + " [OPTIONS]";
  for (const Parameter& positional : command.positionals) {
    usage += fmt::format(" [{}]", positional.name);
  }
  return roff(usage + (program.subcommands_of(command).empty() ? "" : " [COMMAND]"));
}

std::string list_of(const std::vector<Parameter>& parameters) {
  std::string list;
  for (const Parameter& parameter : parameters) {
    const std::string names =
        parameter.short_name.empty() ? parameter.name : parameter.short_name + ", " + parameter.name;
    list += fmt::format(".TP\n\\fB{}\\fR \\fI{}\\fR\n{}\n", roff(names), roff(parameter.placeholder),
                        roff(parameter.help));
  }
  return list;
}

// By convention, the NAME section has a phrase in lower case with no full stop.
std::string phrase_of(std::string sentence) {
  if (sentence.ends_with('.')) {
    sentence.pop_back();
  }
  sentence.at(0) = static_cast<char>(std::tolower(static_cast<unsigned char>(sentence.at(0))));
  return roff(sentence);
}

}  // namespace

std::string man_page(const Program& program, std::string_view version) {
  std::string title = program.name;
  std::ranges::transform(title, title.begin(),
                         [](unsigned char letter) { return static_cast<char>(std::toupper(letter)); });
  std::string page = fmt::format(".TH {} {} \"\" \"{} {}\"\n.nh\n.ad l\n", title, program.man_section,
                                 program.name, version);
  page +=
      fmt::format(".SH NAME\n{} \\- {}\n", fmt::join(program.names(), ", "), phrase_of(program.root.summary));
  page += fmt::format(".SH SYNOPSIS\n{}\n", usage_of(program, program.root));
  page += fmt::format(".SH DESCRIPTION\n{}\n.PP\n{}\n", roff(program.root.summary), roff(program.notes));
  for (const Alias& alias : program.aliases) {
    page += fmt::format(".PP\n.B {}\n{}\n", alias.name, roff(alias.description));
  }
  page += ".SH OPTIONS\n" + list_of(program.root.flags);
  if (!program.commands.empty()) {
    page += ".SH COMMANDS\n";
  }
  for (const Command& command : program.commands) {
    page += fmt::format(".SS {}\n{}\n{}{}", usage_of(program, command), roff(command.summary),
                        list_of(command.positionals), list_of(command.flags));
  }
  return page + fmt::format(".SH SEE ALSO\n.BR {},\nand the manual in share/doc/statecache/docs.\n",
                            program.see_also);
}

}  // namespace statecache::help
