#include "protocol/admin_line.h"

#include "util/fail.h"
#include "util/text.h"

namespace statecache::protocol {

Result<std::vector<std::string>> split_admin_line(std::string_view line) {
  if (line.size() > kMaxAdminLineBytes) {
    return util::invalid("the line is longer than the limit of {} bytes", kMaxAdminLineBytes);
  }
  if (!util::is_utf8(line)) {
    return util::invalid("the line isn't UTF-8");
  }
  line.remove_prefix(line.starts_with("\xef\xbb\xbf") ? 3 : 0);
  line.remove_suffix(line.ends_with('\r') ? 1 : 0);
  std::vector<std::string> words;
  bool in_word = false;
  bool escaped = false;
  char open_quote = 0;
  for (const char c : line) {
    if (static_cast<unsigned char>(c) < ' ' && c != '\t') {
      return util::invalid("the line holds the control character {}", util::quote({&c, 1}));
    }
    if (!escaped && open_quote == 0 && (c == ' ' || c == '\t')) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) {
      words.emplace_back();
    }
    if (std::exchange(escaped, false)) {
      words.back() += c;
    } else if (c == '\\' && open_quote != '\'') {
      escaped = true;
    } else if (open_quote == 0 ? c == '\'' || c == '"' : c == open_quote) {
      open_quote = open_quote == 0 ? c : '\0';
    } else {
      words.back() += c;
    }
  }
  if (escaped || open_quote != 0) {
    return util::invalid("the line ends {}", escaped ? "with a backslash" : "inside quotes");
  }
  return words;
}

std::string quote_admin_word(std::string_view word) {
  std::string quoted = "\"";
  for (const char c : word) {
    if (c == '"' || c == '\\') {
      quoted += '\\';
    }
    quoted += c;
  }
  return quoted + '"';
}

}  // namespace statecache::protocol
