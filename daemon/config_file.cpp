// The only file that includes toml++, which is slow to compile.
#include "daemon/config_file.h"

#include <toml++/toml.h>

#include <algorithm>

#include "util/fail.h"
#include "util/text.h"
#include "util/text_file.h"
#include "util/try.h"

namespace statecache::daemon {
namespace {

std::optional<std::string> text_of(const toml::node& node) {
  if (const auto* text = node.as_string()) {
    return text->get();
  }
  if (const auto* integer = node.as_integer()) {
    const bool is_octal = integer->flags() == toml::value_flags::format_as_octal;
    return is_octal ? fmt::format("{:o}", integer->get()) : std::to_string(integer->get());
  }
  if (const auto* number = node.as_floating_point()) {
    return fmt::format("{}", number->get());
  }
  if (const auto* truth = node.as_boolean()) {
    return truth->get() ? "true" : "false";
  }
  return std::nullopt;
}

ConfigLine entry_of(size_t number, std::string_view key, const toml::node& node, int depth) {
  ConfigLine entry{number, std::string(key), text_of(node), node.is_table(), node.is_array()};
  if (depth > 0 && entry.is_table) {
    for (const auto& [name, child] : *node.as_table()) {
      entry.children.push_back(entry_of(name.source().begin.line, name.str(), child, depth - 1));
    }
    std::ranges::stable_sort(entry.children, {}, &ConfigLine::number);
  } else if (depth > 0 && entry.is_list) {
    for (const toml::node& item : *node.as_array()) {
      entry.children.push_back(entry_of(item.source().begin.line, "", item, depth - 1));
    }
  }
  return entry;
}

// The commonest mistake is a value such as 20G without its quotes.
std::string hint_for(std::string_view line) {
  const bool is_bare =
      line.find('=') != std::string_view::npos && line.find_first_of("\"'") == std::string_view::npos;
  return is_bare ? "; text, sizes and durations need quotes, as in capacity = \"20G\"" : "";
}

}  // namespace

Result<std::vector<ConfigLine>> read_config_file(const std::string& path) {
  SC_ASSIGN(const std::vector<std::string> lines, util::read_lines(path, kMaxConfigBytes));
  std::string joined;
  for (size_t i = 0; i < lines.size(); ++i) {
    // It also bounds the depth of dotted keys, which the parser doesn't.
    if (lines[i].size() > kMaxConfigLineBytes) {
      return util::invalid("{}, line {}: it is longer than the limit of {} bytes", util::printable(path),
                           i + 1, kMaxConfigLineBytes);
    }
    joined += lines[i] + '\n';
  }
  try {
    constexpr int kDepth = 4;  // namespaces, a name, a key, an item
    return entry_of(0, "", toml::parse(joined), kDepth).children;
  } catch (const toml::parse_error& error) {
    const size_t number = std::clamp<size_t>(error.source().begin.line, 1, lines.size());
    const bool is_duplicate = error.description().find("redefine") != std::string_view::npos;
    return util::invalid("{}, line {}: {}{}", util::printable(path), number,
                         util::printable(error.description()),
                         is_duplicate ? "" : hint_for(lines[number - 1]));
  }
}

}  // namespace statecache::daemon
