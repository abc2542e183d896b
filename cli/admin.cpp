#include "cli/admin.h"

#include <unistd.h>

#include "cli/request.h"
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

bool is_manifest_id(const std::string& value) {
  const bool is_hex = value.find_first_not_of("0123456789abcdefABCDEF") == std::string::npos;
  return is_hex && ::access(value.c_str(), F_OK) != 0;
}

Result<Manifest> stored_manifest(const Arguments& arguments, const std::string& id) {
  SC_ASSIGN(const Answer answer, ask(arguments, "manifests" + admin_word(id), kIndexWait));
  return Manifest::parse(answer["manifest"].json());
}

Result<std::string> admin_filter(const Arguments& arguments) {
  const std::string value = arguments.text(kManifestFilterFlag.name);
  if (is_manifest_id(value)) {
    return admin_flags(arguments, {"--namespace", kManifestFilterFlag.name});
  }
  SC_ASSIGN(const Manifest manifest, load_manifest(value));
  return admin_flags(arguments, {"--namespace"}) + " --manifest " + to_hex(manifest.id());
}

Report report_of(const Answer& answer, std::string text) {
  return {.text = std::move(text), .json = answer.json()};
}

}  // namespace statecache::cli
