// The only file that includes CLI11, which is slow to compile.
#include "daemon/config/command_line.h"

#include <fmt/ranges.h>
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "manifest/enum_names.h"
#include "protocol/address.h"
#include "util/fail.h"
#include "util/help.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::daemon {
namespace {

Error usage_error(std::string_view problem) {
  return util::invalid("{} (see statecached --help)", problem);
}

void declare(CLI::App& app, const Flag& flag) {
  CLI::Option* option = flag.placeholder.empty() ? app.add_flag(flag.name)
                                                 : app.add_option(flag.name, CLI::callback_t())
                                                       ->type_name(std::string(flag.placeholder))
                                                       ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  option->description(std::string(flag.help))->group(std::string(flag.heading));
}

Status refuse_extras(const CLI::App& app) {
  const std::vector<std::string> extras = app.remaining();
  if (extras.empty()) {
    return {};
  }
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) {
    if (!option->get_group().empty()) {
      names.push_back(option->get_name());
    }
  }
  const std::vector<std::string_view> known(names.begin(), names.end());
  const std::string word = extras.front().substr(0, extras.front().find('='));
  return usage_error(fmt::format("unknown {} {}{}", word.starts_with('-') ? "flag" : "argument",
                                 util::quote(word), util::suggestion(word, known)));
}

}  // namespace

std::vector<Flag> flags() {
  std::vector<Flag> all = {
      {"--config", "FILE", "Read settings from this TOML file [STATECACHE_CONFIG]", "Options"},
      {"--check-config", "", "Check the settings, print them and exit", "Options"},
      // These two are for `statecache fsck`, which has no store of its own.
      {"--fsck", "MODE"},
      {"--json"},
  };
  for (const Setting& setting : settings()) {
    all.push_back(
        {setting.flag(), setting.placeholder == "BOOL" ? "" : setting.placeholder, setting.help, "Settings"});
  }
  return all;
}

Result<Invocation> parse_command_line(std::span<const std::string> words) {
  CLI::App app(std::string(kProgramSummary), "statecached");
  app.allow_extras();
  app.footer(std::string(kProgramNotes));
  app.set_version_flag("--version", "statecached " STATECACHE_VERSION, "Print the version and exit");
  for (const Flag& flag : flags()) {
    declare(app, flag);
  }
  const CLI::Option* file = app.get_option("--config");
  const CLI::Option* check = app.get_option("--check-config");
  const CLI::Option* fsck = app.get_option("--fsck");
  const CLI::Option* json = app.get_option("--json");

  try {
    app.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::CallForHelp&) {
    return Invocation{Invocation::Action::Print, util::help_of(app, 32)};
  } catch (const CLI::CallForVersion& version) {
    return Invocation{Invocation::Action::Print, fmt::format("{}\n", version.what())};
  } catch (const CLI::ParseError& error) {
    return usage_error(util::printable(error.what()));
  }
  SC_TRY(refuse_extras(app));

  Invocation invocation{.action =
                            check->count() > 0 ? Invocation::Action::CheckConfig : Invocation::Action::Serve};
  if (fsck->count() > 0) {
    SC_ASSIGN(const size_t mode,
              model::find_word("mode of --fsck", fsck->results().back(), model::words("check", "repair")));
    invocation.action = mode == 0 ? Invocation::Action::CheckStore : Invocation::Action::RepairStore;
    invocation.sources.skips_namespaces = true;
    invocation.as_json = json->count() > 0;
  } else if (json->count() > 0) {
    return usage_error("unknown flag '--json'; for the log, use --log-format json");
  }
  invocation.sources.file =
      file->count() > 0 ? file->results().back() : protocol::environment("STATECACHE_CONFIG");
  if (file->count() > 0 && invocation.sources.file.empty()) {
    return usage_error("--config is empty");
  }
  for (const Setting& setting : settings()) {
    if (const CLI::Option* option = app.get_option(setting.flag()); option->count() > 0) {
      if (setting.is_list() && std::ranges::any_of(option->results(), [](const std::string& value) {
            return value.find('\n') != std::string::npos;
          })) {
        return util::invalid("{} holds a line break; for several values, repeat the flag", setting.flag());
      }
      // With one directory, a later --capacity overrides an earlier one, as for any other flag.
      const bool takes_all = setting.is_list() && app.get_option("--data-dir")->count() > 1;
      invocation.sources.flags.emplace(setting.key, takes_all
                                                        ? fmt::to_string(fmt::join(option->results(), "\n"))
                                                        : option->results().back());
    }
  }
  return invocation;
}

}  // namespace statecache::daemon
