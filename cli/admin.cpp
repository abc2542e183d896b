#include "cli/admin.h"

#include "protocol/admin_line.h"
#include "statecache/admin.h"
#include "util/try.h"

namespace statecache::cli {

Result<Answer> ask(const Arguments& arguments, std::string_view line, std::chrono::milliseconds wait) {
  SC_ASSIGN(const auto timeout, arguments.duration("--timeout"));
  return ask_within(arguments, line, timeout.value_or(wait));
}

Result<Answer> ask_within(const Arguments& arguments, std::string_view line, std::chrono::milliseconds wait) {
  SC_ASSIGN(const std::string answer,
            admin_command(line, {.socket = arguments.text("--admin-socket"), .timeout = wait}));
  return Answer::parse(answer);
}

std::string admin_word(std::string_view word) {
  return " " + protocol::quote_admin_word(word);
}

std::string admin_flags(const Arguments& arguments, std::initializer_list<std::string_view> names) {
  std::string words;
  for (const std::string_view name : names) {
    if (arguments.has(name)) {
      // With the equals sign, a value may start with dashes.
      words += admin_word(std::string(name) + "=" + arguments.text(name));
    }
  }
  return words;
}

Report report_of(const Answer& answer, std::string text) {
  return {.text = std::move(text), .json = answer.json()};
}

}  // namespace statecache::cli
