#include "cli/admin.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "statecache/admin.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMaxDepth = 16;
constexpr size_t kIndent = 2;

// A value that fits on its name's line.
bool is_flat(const Json& value) {
  return value.is_primitive() || value.empty() ||
         (value.is_array() &&
          std::all_of(value.begin(), value.end(), [](const Json& item) { return item.is_primitive(); }));
}

std::string format_flat(std::string_view name, const Json& value) {
  if (value.empty()) {
    return "none";
  }
  if (value.is_array()) {
    std::string list;
    for (const Json& item : value) {
      list += (list.empty() ? "" : ", ") + format_flat(name, item);
    }
    return list;
  }
  if (value.is_number_unsigned() && name.ends_with("_bytes")) {
    const auto bytes = value.get<uint64_t>();
    return util::format_bytes(bytes) + (bytes < 1024 ? "" : fmt::format(" ({})", bytes));
  }
  return value.is_string() ? util::printable(value.get_ref<const std::string&>()) : value.dump();
}

// An object's fields in two columns, with what is nested indented. A list's names are its indexes.
std::string format_fields(const Json& fields, size_t indent) {
  size_t width = 0;
  for (const auto& field : fields.items()) {
    width = std::max(width, is_flat(field.value()) ? util::printable(field.key()).size() : 0);
  }
  std::string text;
  for (const auto& field : fields.items()) {
    const std::string name = util::printable(field.key());
    text.append(indent, ' ');
    if (is_flat(field.value())) {
      text += fmt::format("{:<{}}  {}\n", name, width, format_flat(name, field.value()));
    } else {
      text += fmt::format("{}:\n{}", name, format_fields(field.value(), indent + kIndent));
    }
  }
  return text;
}

}  // namespace

Result<Report> report_of_answer(std::string_view answer) {
  bool too_deep = false;
  const auto within_depth = [&](int depth, Json::parse_event_t, Json&) {
    too_deep |= depth > kMaxDepth;
    return !too_deep;
  };
  Json fields = Json::parse(answer, within_depth, false);
  if (too_deep || !fields.is_object() || !fields["ok"].is_boolean()) {
    return util::fail(ErrorCode::Protocol, "the admin socket's answer isn't one of statecached's: {}",
                      util::quote(answer));
  }
  if (!fields["ok"].get<bool>()) {
    return util::fail(
        ErrorCode::Refused, "the daemon refused: {}",
        format_flat("error", fields["error"].is_string() ? fields["error"] : Json("no reason given")));
  }
  std::string json = fields.dump(-1, ' ', true);
  fields.erase("ok");
  return Report{.text = format_fields(fields, 0), .json = std::move(json)};
}

Result<Report> ask_daemon(std::string_view line, const Arguments& arguments) {
  AdminOptions options = {.socket = arguments.text("--admin-socket")};
  SC_ASSIGN(const auto timeout, arguments.duration("--timeout"));
  options.timeout = timeout.value_or(options.timeout);
  SC_ASSIGN(const std::string answer, admin_command(line, options));
  return report_of_answer(answer);
}

}  // namespace statecache::cli
