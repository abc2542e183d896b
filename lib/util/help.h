// A program's --help, in a layout that stays the same when CLI11's own changes between versions. Safe to call
// from any thread.
#pragma once

#include <fmt/format.h>

#include <CLI/App.hpp>
#include <algorithm>
#include <map>

namespace statecache::util {

// `column` is where the descriptions start.
inline std::string help_of(const CLI::App& app, size_t column) {
  std::vector<std::string> headings = {"Positionals", "Options"};
  std::map<std::string, std::string> sections;
  const auto add = [&](const std::string& heading, const std::string& item, const std::string& text) {
    if (std::ranges::find(headings, heading) == headings.end()) {
      headings.push_back(heading);
    }
    const bool fits = item.size() + 4 <= column;
    sections[heading] += fits ? fmt::format("  {:<{}}{}\n", item, column - 2, text)
                              : fmt::format("  {}\n{:<{}}{}\n", item, "", column, text);
  };

  std::string usage = app.get_name() + " [OPTIONS]";
  std::vector<const CLI::Option*> inherited;
  for (const CLI::App* parent = app.get_parent(); parent != nullptr; parent = parent->get_parent()) {
    usage.insert(0, parent->get_name() + " ");
    std::ranges::copy(parent->get_options(), std::back_inserter(inherited));
  }
  for (const CLI::Option* option : app.get_options()) {
    if (option->get_group().empty() || std::ranges::count(inherited, option) > 0) {
      continue;
    }
    const bool is_positional = option->get_positional();
    const std::string name = option == app.get_help_ptr() ? "-h,--help" : option->get_name(is_positional);
    const bool has_value = option->get_items_expected_max() > 0;
    const bool has_own_group = option->get_group() != "Options" && option->get_group() != "OPTIONS";
    usage += is_positional ? " [" + name + "]" : "";
    add(is_positional   ? "Positionals"
        : has_own_group ? option->get_group()
                        : "Options",
        has_value ? name + " " + option->get_type_name() : name, option->get_description());
  }
  for (const CLI::App* command : app.get_subcommands(nullptr)) {
    add("Commands", command->get_name(), command->get_description());
  }

  std::string help = fmt::format("{}\nUsage: {}{}\n", app.get_description(), usage,
                                 sections.contains("Commands") ? " [COMMAND]" : "");
  for (const std::string& heading : headings) {
    help += sections.contains(heading) ? fmt::format("\n{}:\n{}", heading, sections[heading]) : "";
  }
  return fmt::format("{}\n{}\n", help, app.get_footer());
}

}  // namespace statecache::util
