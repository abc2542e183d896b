#include "cli/admin.h"

#include <filesystem>

#include "protocol/address.h"
#include "protocol/admin_line.h"
#include "statecache/admin.h"
#include "statecache/client.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

Result<Answer> exchange(const Arguments& arguments, std::string_view line, std::chrono::milliseconds wait) {
  SC_ASSIGN(const std::string answer,
            admin_command(line, {.socket = arguments.text("--admin-socket"), .timeout = wait}));
  return Answer::parse(answer);
}

bool chooses_a_daemon_by_address_alone(const Arguments& arguments) {
  return !arguments.has("--admin-socket") &&
         (arguments.has("--connect") || (!protocol::environment("STATECACHE_ADDRESS").empty() &&
                                         protocol::environment("STATECACHE_ADMIN_SOCKET").empty()));
}

bool serves(const Answer& status, const std::string& address) {
  if (protocol::is_socket_path(address)) {
    const std::filesystem::path socket = status["socket"].text();
    std::error_code error;
    return socket.is_absolute() &&
           std::filesystem::canonical(socket, error) == std::filesystem::canonical(address, error) && !error;
  }
  const auto named = protocol::parse_tcp_address(address);
  const auto served = protocol::parse_tcp_address(status["listen"].text());
  return named && served && named->port == served->port &&
         (named->host == served->host || named->host == "localhost" || named->host == "127.0.0.1" ||
          named->host == "::1");
}

// Or else `clear --connect OTHER` would empty the default daemon.
Status check_same_daemon(const Arguments& arguments, std::chrono::milliseconds wait) {
  if (!chooses_a_daemon_by_address_alone(arguments)) {
    return {};
  }
  SC_ASSIGN(const Answer status, exchange(arguments, "status", wait));
  const std::string address = Client({.address = arguments.text("--connect")}).address();
  if (serves(status, address)) {
    return {};
  }
  return util::invalid(
      "this command uses the admin socket {}, which may not belong to the daemon at {}; choose the daemon "
      "with --admin-socket",
      util::quote(status["admin_socket"].text()), util::quote(address));
}

}  // namespace

Result<Answer> ask(const Arguments& arguments, std::string_view line, std::chrono::milliseconds wait) {
  SC_ASSIGN(const auto timeout, arguments.duration("--timeout"));
  return ask_within(arguments, line, timeout.value_or(wait));
}

Result<Answer> ask_within(const Arguments& arguments, std::string_view line, std::chrono::milliseconds wait) {
  SC_TRY(check_same_daemon(arguments, wait));
  return exchange(arguments, line, wait);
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
