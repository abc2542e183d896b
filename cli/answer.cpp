#include "cli/answer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "util/fail.h"
#include "util/text.h"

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

ErrorCode code_named(const std::string& name) {
  for (auto number = static_cast<uint8_t>(ErrorCode::InvalidArgument);
       number <= static_cast<uint8_t>(ErrorCode::Internal); ++number) {
    if (to_string(static_cast<ErrorCode>(number)) == name) {
      return static_cast<ErrorCode>(number);
    }
  }
  return ErrorCode::Refused;
}

}  // namespace

Answer::Answer() : value_(std::make_shared<Json>()) {}

Result<Answer> Answer::parse(std::string_view line) {
  bool too_deep = false;
  const auto within_depth = [&](int depth, Json::parse_event_t, Json&) {
    too_deep |= depth > kMaxDepth;
    return !too_deep;
  };
  Json fields = Json::parse(line, within_depth, false);
  if (too_deep || !fields.is_object() || !fields["ok"].is_boolean()) {
    return util::fail(ErrorCode::Protocol, "the admin socket's response doesn't look like statecached's: {}",
                      util::quote(line));
  }
  const bool ok = fields["ok"].get<bool>();
  Answer answer(std::make_shared<Json>(std::move(fields)));
  if (ok) {
    return answer;
  }
  const ErrorCode code = code_named(answer["code"].text());
  const std::string reason = answer["error"].text();
  return util::fail(code, "{}{}", code == ErrorCode::InvalidArgument ? "" : "the daemon refused: ",
                    reason.empty() ? "no reason given" : reason);
}

Answer Answer::operator[](std::string_view name) const {
  const auto found = value_->find(std::string(name));
  return found == value_->end() ? Answer() : Answer({value_, &*found});
}

std::vector<Answer> Answer::items() const {
  std::vector<Answer> all;
  if (value_->is_array()) {
    for (const Json& item : *value_) {
      all.push_back(Answer({value_, &item}));
    }
  }
  return all;
}

std::vector<std::string> Answer::names() const {
  std::vector<std::string> all;
  if (value_->is_object()) {
    for (const auto& field : value_->items()) {
      all.push_back(field.key());
    }
  }
  return all;
}

bool Answer::is_null() const {
  return value_->is_null();
}

uint64_t Answer::number() const {
  return value_->is_number_unsigned() ? value_->get<uint64_t>() : 0;
}

double Answer::real() const {
  return value_->is_number() ? value_->get<double>() : 0;
}

std::string Answer::text() const {
  return value_->is_primitive() && !is_null() ? format_flat("", *value_) : "";
}

std::string Answer::json() const {
  return value_->dump(-1, ' ', true);
}

std::string Answer::as_fields(const std::function<bool(const std::string& name)>& is_hidden) const {
  Json fields = value_->is_object() ? *value_ : Json::object();
  for (const std::string& name : names()) {
    if (name == "ok" || (is_hidden && is_hidden(name))) {
      fields.erase(name);
    }
  }
  return format_fields(fields, 0);
}

}  // namespace statecache::cli
