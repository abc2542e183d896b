// The only file that includes toml++, which is slow to compile.
#include "daemon/config/config_file.h"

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

// The length of the string that `text` starts with, in any of TOML's four kinds of quotes.
size_t string_length(std::string_view text) {
  const char quote = text.front();
  const std::string_view delimiter = text.substr(0, text.starts_with(std::string(3, quote)) ? 3 : 1);
  size_t end = delimiter.size();
  while (end < text.size() && !text.substr(end).starts_with(delimiter)) {
    end += quote == '"' && text[end] == '\\' ? 2 : 1;
  }
  // A string in three quotes may itself end with quotes.
  return std::min(delimiter.size() == 1 ? end + 1 : text.find_first_not_of(quote, end), text.size());
}

// toml++ walks and frees its tables recursively, and puts no limit on the parts of a dotted key.
Status check_nesting(const std::string& path, std::string_view text) {
  size_t brackets = 0;
  size_t key_parts = 1;
  for (size_t at = 0; at < text.size();) {
    const char next = text[at];
    brackets += next == '[' || next == '{' ? 1 : 0;
    brackets -= (next == ']' || next == '}') && brackets > 0 ? 1 : 0;
    key_parts = next == '=' || next == ',' || next == '\n' ? 1 : key_parts + (next == '.' ? 1 : 0);
    if (brackets > kMaxConfigDepth || key_parts > kMaxConfigDepth) {
      return util::invalid("{}, line {}: {} nest deeper than the limit of {} levels", util::printable(path),
                           std::ranges::count(text.substr(0, at), '\n') + 1,
                           brackets > kMaxConfigDepth ? "lists and tables" : "dotted keys", kMaxConfigDepth);
    }
    if (next == '"' || next == '\'') {
      at += string_length(text.substr(at));
    } else {
      at = next == '#' ? text.find('\n', at) : at + 1;
    }
  }
  return {};
}

}  // namespace

Result<std::vector<ConfigLine>> read_config_file(const std::string& path) {
  SC_ASSIGN(const std::vector<std::string> lines, util::read_lines(path, kMaxConfigBytes));
  std::string joined;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].size() > kMaxConfigLineBytes) {
      return util::invalid("{}, line {}: it is longer than the limit of {} bytes", util::printable(path),
                           i + 1, kMaxConfigLineBytes);
    }
    joined += lines[i] + '\n';
  }
  SC_TRY(check_nesting(path, joined));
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
