#include "manifest/json_field.h"

#include <algorithm>

#include "manifest/json.h"
#include "manifest/limits.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache::model {
namespace {

using Json = nlohmann::json;

std::string describe(const Json& value) {
  if (value.is_string()) {
    return "the string " + util::quote(value.get_ref<const std::string&>());
  }
  if (value.is_structured()) {
    return value.is_array() ? "a list" : "an object";
  }
  return value.dump();
}

}  // namespace

JsonField::JsonField(std::shared_ptr<const Json> value, std::string path, std::string remark)
    : value_(std::move(value)), path_(std::move(path)), remark_(std::move(remark)) {}

Result<JsonField> JsonField::parse(std::string_view content) {
  if (content.size() > kMaxManifestBytes) {
    return util::invalid("the JSON has {} bytes; the limit is {}", content.size(), kMaxManifestBytes);
  }
  SC_ASSIGN(const std::string decoded, util::decode_text(content));
  SC_ASSIGN(Json document, parse_json(decoded));
  return JsonField(std::make_shared<const Json>(std::move(document)), "", "");
}

Error JsonField::error(std::string_view message) const {
  return util::invalid("{}{}: {}", path_.empty() ? "top level" : path_, remark_, message);
}

Error JsonField::expected(std::string_view what) const {
  return error(fmt::format("expected {}, not {}", what, describe(*value_)));
}

JsonField JsonField::with_remark(std::string remark) const {
  return {value_, path_, std::move(remark)};
}

bool JsonField::is_null() const {
  return value_->is_null();
}

bool JsonField::is_number() const {
  return value_->is_number();
}

bool JsonField::is_string() const {
  return value_->is_string();
}

bool JsonField::is_array() const {
  return value_->is_array();
}

bool JsonField::is_object() const {
  return value_->is_object();
}

Result<uint64_t> JsonField::integer(uint64_t min, uint64_t max) const {
  if (value_->is_number_unsigned()) {
    if (const auto number = value_->get<uint64_t>(); min <= number && number <= max) {
      return number;
    }
  }
  return expected(min == 1 ? fmt::format("a positive integer up to {}", max)
                           : fmt::format("an integer from {} to {}", min, max));
}

Result<double> JsonField::real(double min, double max) const {
  if (is_number()) {
    if (const auto number = value_->get<double>(); min <= number && number <= max) {
      return number;
    }
  }
  return expected(fmt::format("a number from {} to {}", min, max));
}

Result<bool> JsonField::boolean() const {
  if (!value_->is_boolean()) {
    return expected("true or false");
  }
  return value_->get<bool>();
}

Result<std::string> JsonField::text() const {
  if (!is_string()) {
    return expected("a string");
  }
  const auto& string = value_->get_ref<const std::string&>();
  if (string.size() > kMaxTextBytes) {
    return error(fmt::format("the string has {} bytes; the limit is {}", string.size(), kMaxTextBytes));
  }
  return string;
}

Result<std::string> JsonField::name() const {
  return parsed([](std::string_view spelling) -> Result<std::string> {
    SC_TRY(validate_name(spelling));
    return std::string(spelling);
  });
}

Result<size_t> JsonField::word(std::string_view what, Words valid) const {
  return parsed([&](std::string_view spelling) { return find_word(what, spelling, valid); });
}

Result<std::vector<JsonField>> JsonField::elements(size_t max_count) const {
  if (!is_array()) {
    return expected("a list");
  }
  if (value_->size() > max_count) {
    return error(fmt::format("{} entries; the limit is {}", value_->size(), max_count));
  }
  std::vector<JsonField> fields;
  for (const Json& element : *value_) {
    fields.push_back({{value_, &element}, fmt::format("{}[{}]", path_, fields.size()), remark_});
  }
  return fields;
}

JsonField JsonField::member(std::string_view key, const Json& value) const {
  const std::string shown = util::printable(key.substr(0, kMaxNameBytes));
  return {{value_, &value}, path_.empty() ? shown : fmt::format("{}.{}", path_, shown), remark_};
}

Result<std::vector<std::pair<std::string, JsonField>>> JsonField::members(size_t max_count) const {
  if (!is_object()) {
    return expected("an object");
  }
  if (value_->size() > max_count) {
    return error(fmt::format("{} entries; the limit is {}", value_->size(), max_count));
  }
  std::vector<std::pair<std::string, JsonField>> fields;
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    fields.emplace_back(key, member(key, value));
  }
  return fields;
}

Status JsonField::check_fields(Words valid) const {
  if (!is_object()) {
    return expected("an object");
  }
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    if (std::find(valid.begin(), valid.end(), key) == valid.end()) {
      return error(unknown_word("field", key, valid).message);
    }
  }
  return {};
}

std::optional<JsonField> JsonField::find(std::string_view field) const {
  const auto found = value_->find(field);
  if (found == value_->end()) {
    return std::nullopt;
  }
  return member(field, *found);
}

Result<JsonField> JsonField::require(std::string_view field) const {
  if (auto found = find(field)) {
    return *std::move(found);
  }
  return member(field, *value_).error("this required field is missing");
}

}  // namespace statecache::model
