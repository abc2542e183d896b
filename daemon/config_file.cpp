// The only file that includes toml++, which is slow to compile.
#include "daemon/config_file.h"

#include <fcntl.h>
#include <toml++/toml.h>

#include <algorithm>

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "util/unique_fd.h"

namespace statecache::daemon {
namespace {

Result<std::string> read_bounded(const std::string& path) {
  const std::string action = "can't read " + util::printable(path);
  // Without O_NONBLOCK, a reload would wait for ever on a named pipe that nobody writes to.
  const util::UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file || ::fcntl(file.get(), F_SETFL, 0) != 0) {
    return util::os_error(ErrorCode::InvalidArgument, action, errno);
  }
  std::string content(kMaxConfigBytes + 1, '\0');
  for (size_t size = 0; size < content.size();) {
    const ssize_t count = ::read(file.get(), content.data() + size, content.size() - size);
    if (count < 0) {
      return util::os_error(ErrorCode::InvalidArgument, action, errno);
    }
    if (count == 0) {
      content.resize(size);
      return content;
    }
    size += count;
  }
  return util::invalid("{} is larger than the limit of {}", util::printable(path),
                       util::format_bytes(kMaxConfigBytes));
}

// With every kind of line end as LF.
std::vector<std::string> lines_of(std::string_view text) {
  std::vector<std::string> lines(1);
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\n' || (text[i] == '\r' && !text.substr(i + 1).starts_with('\n'))) {
      lines.emplace_back();
    } else if (text[i] != '\r') {
      lines.back() += text[i];
    }
  }
  return lines;
}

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

Result<std::vector<std::string>> read_lines(const std::string& path) {
  SC_ASSIGN(const std::string content, read_bounded(path));
  const auto text = util::decode_text(content);
  if (!text) {
    return util::invalid("{}: {}", util::printable(path), text.error().message);
  }
  return lines_of(*text);
}

Result<std::vector<ConfigLine>> read_config_file(const std::string& path) {
  SC_ASSIGN(const std::vector<std::string> lines, read_lines(path));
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
