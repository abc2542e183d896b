// The only file that includes CLI11, which is slow to compile.
#include "cli/command_line.h"

#include <fmt/ranges.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <map>

#include "util/fail.h"
#include "util/help.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

constexpr size_t kHelpColumn = 28;

// "manifest" for "manifest check"; empty for a command in no group.
std::string_view group_of(std::string_view name) {
  const size_t space = name.rfind(' ');
  return name.substr(0, space == std::string_view::npos ? 0 : space);
}

std::string_view last_word(std::string_view name) {
  return name.substr(name.rfind(' ') + 1);
}

// CLI11 takes the words in reverse. It would read `--salt=` as `--salt`, and take the next word as the value.
std::vector<std::string> prepare(std::span<const std::string> words) {
  std::vector<std::string> prepared;
  for (const std::string& word : words) {
    if (word.starts_with("--") && word.find('=') == word.size() - 1) {
      prepared.push_back(word.substr(0, word.size() - 1));
      prepared.emplace_back();
    } else {
      prepared.push_back(word);
    }
  }
  std::reverse(prepared.begin(), prepared.end());
  return prepared;
}

// Unknown and missing arguments are reported here rather than by CLI11, so that a misspelt flag gets a
// suggestion instead of a complaint that the right one is absent.
class Parser {
 public:
  Parser() : root_(std::string(kProgramSummary), "statecache") {
    root_.allow_extras()->fallthrough()->require_subcommand(0, 1);
    root_.footer(std::string(kProgramNotes));
    root_.set_version_flag("--version", "statecache " STATECACHE_VERSION, "Print the version and exit");
    declare(root_, global_flags());

    std::string footer = "Global flags:";
    for (const Parameter& flag : global_flags()) {
      footer += fmt::format(" {}", flag.name);
    }
    footer += "\n(see statecache --help)";

    apps_[""] = &root_;
    for (const Command& command : commands()) {
      CLI::App* app =
          apps_.at(group_of(command.name))
              ->add_subcommand(std::string(last_word(command.name)), std::string(command.summary));
      app->footer(footer);
      declare(*app, command.parameters);
      apps_[command.name] = app;
    }
  }

  Result<Invocation> parse(std::span<const std::string> words) {
    try {
      root_.parse(prepare(words));
    } catch (const CLI::CallForHelp&) {
      return Invocation{.text = help(chosen_name())};
    } catch (const CLI::CallForVersion& version) {
      return Invocation{.text = fmt::format("{}\n", version.what())};
    } catch (const CLI::ParseError& error) {
      return usage_error(util::printable(error.what()));
    }

    Invocation invocation{.command = chosen()};
    SC_TRY(refuse_extras());
    if (invocation.command == nullptr || invocation.command->run == nullptr) {
      return usage_error(fmt::format("expected a command: {}", fmt::join(subcommand_names(), ", ")));
    }
    SC_TRY(collect(root_, global_flags(), invocation.arguments));
    SC_TRY(collect(*apps_.at(chosen_name()), invocation.command->parameters, invocation.arguments));
    return invocation;
  }

  std::string help(std::string_view name) const { return util::help_of(*apps_.at(name), kHelpColumn); }

 private:
  static void declare(CLI::App& app, const std::vector<Parameter>& parameters) {
    for (const Parameter& parameter : parameters) {
      const std::string name(parameter.name);
      const std::string help = help_of(parameter);
      if (parameter.placeholder.empty()) {
        app.add_flag(name, help)->disable_flag_override();
      } else {
        app.add_option(name, CLI::callback_t(), help)->type_name(std::string(parameter.placeholder));
      }
    }
  }

  // The innermost command or group on the line.
  const Command* chosen() const {
    const Command* result = nullptr;
    for (const Command& command : commands()) {
      if (apps_.at(command.name)->parsed()) {
        result = &command;
      }
    }
    return result;
  }

  std::string_view chosen_name() const { return chosen() == nullptr ? "" : chosen()->name; }

  std::vector<std::string_view> subcommand_names() const {
    std::vector<std::string_view> names;
    for (const Command& command : commands()) {
      if (group_of(command.name) == chosen_name()) {
        names.push_back(last_word(command.name));
      }
    }
    return names;
  }

  static std::string command_line_of(std::string_view name) {
    return name.empty() ? "statecache" : fmt::format("statecache {}", name);
  }

  Error usage_error(std::string_view problem) const {
    return util::invalid("{} (see {} --help)", problem, command_line_of(chosen_name()));
  }

  Status refuse_extras() const {
    std::vector<std::string> extras = root_.remaining(true);
    std::erase(extras, "--");
    if (extras.empty()) {
      return {};
    }
    // The value of a misspelt flag is left over too, and isn't the cause.
    const auto flag = std::find_if(extras.begin(), extras.end(),
                                   [](const std::string& word) { return word.starts_with('-'); });
    const std::vector<std::string_view> names = subcommand_names();
    if (!names.empty() && flag != extras.begin()) {
      return usage_error(
          fmt::format("unknown command {}{}", util::quote(extras[0]), util::suggestion(extras[0], names)));
    }
    if (flag == extras.end()) {
      return usage_error(fmt::format("unexpected argument {}", util::quote(extras[0])));
    }
    const std::string name = flag->substr(0, flag->find('='));
    std::vector<std::string_view> flags = flag_names();
    if (std::find(flags.begin(), flags.end(), name) != flags.end()) {
      return usage_error(fmt::format("{} belongs after the command", name));
    }
    std::erase(flags, "--all");  // a slip of the hand must not be led to the flag that removes the most
    return usage_error(fmt::format("unknown flag {}{}", util::quote(name), util::suggestion(name, flags)));
  }

  std::vector<std::string_view> flag_names() const {
    std::vector<std::string_view> names;
    for (const Parameter& flag : global_flags()) {
      names.push_back(flag.name);
    }
    if (const Command* command = chosen()) {
      for (const Parameter& parameter : command->parameters) {
        names.push_back(parameter.name);
      }
    }
    return names;
  }

  Status collect(const CLI::App& app, const std::vector<Parameter>& parameters, Arguments& arguments) const {
    for (const Parameter& parameter : parameters) {
      const CLI::results_t& values = app.get_option(std::string(parameter.name))->results();
      if (values.empty()) {
        if (parameter.required) {
          return usage_error(fmt::format("{} is required", parameter.name));
        }
        continue;
      }
      if (values.size() > 1 && !parameter.placeholder.empty()) {
        return usage_error(fmt::format("{} is given more than once", parameter.name));
      }
      if (values.front().empty() && !parameter.may_be_empty) {
        return usage_error(fmt::format("{} is empty", parameter.name));
      }
      arguments.set(parameter.name, values.front());
    }
    return {};
  }

  CLI::App root_;
  std::map<std::string_view, CLI::App*> apps_;  // by the command's name; the root's is empty
};

}  // namespace

Result<std::string> help_of(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Command& command : commands()) {
    names.push_back(command.name);
  }
  if (!name.empty() && std::find(names.begin(), names.end(), name) == names.end()) {
    return util::invalid("unknown command {}{}", util::quote(name), util::suggestion(name, names));
  }
  return Parser().help(name);
}

std::string help_of(const Parameter& parameter) {
  return fmt::format("{}{}", parameter.help, parameter.required ? " (required)" : "");
}

Result<Invocation> parse_command_line(std::span<const std::string> words) {
  return Parser().parse(words);
}

}  // namespace statecache::cli
