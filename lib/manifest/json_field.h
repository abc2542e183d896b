// Typed access to parsed JSON, with errors that name the place.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "manifest/enum_names.h"
#include "statecache/error.h"
#include "util/try.h"

namespace statecache::model {

// A value and its path, such as "tensors[2].shape". It shares ownership of its document, and is immutable.
class JsonField {
 public:
  // Takes a file's content as people save it, of at most kMaxManifestBytes.
  static Result<JsonField> parse(std::string_view content);

  const std::string& path() const { return path_; }
  // "<path>: <message>".
  Error error(std::string_view message) const;
  // "<path>: expected <what>, not <this value>".
  Error expected(std::string_view what) const;
  // The same value, with a remark after the path in each message about it or its parts.
  JsonField with_remark(std::string remark) const;

  bool is_null() const;
  bool is_number() const;
  bool is_string() const;
  bool is_array() const;
  bool is_object() const;

  Result<uint64_t> integer(uint64_t min, uint64_t max) const;
  Result<double> real(double min, double max) const;
  Result<bool> boolean() const;
  Result<std::string> text() const;  // of at most kMaxTextBytes
  Result<std::string> name() const;  // see validate_name
  Result<std::vector<JsonField>> elements(size_t max_count) const;
  Result<std::vector<std::pair<std::string, JsonField>>> members(size_t max_count) const;

  // Fails unless this is an object with no other fields than those.
  Status check_fields(Words valid) const;
  std::optional<JsonField> find(std::string_view field) const;
  Result<JsonField> require(std::string_view field) const;

  // Gives a string to a parser such as parse_dtype, and adds the place to its error.
  template <class Parser>
  auto parsed(Parser parser) const -> decltype(parser(std::string_view())) {
    SC_ASSIGN(const std::string spelling, text());
    auto result = parser(spelling);
    if (!result) {
      return error(result.error().message);
    }
    return result;
  }

  // The index of a string in the list, whatever its letter case.
  Result<size_t> word(std::string_view what, Words valid) const;

 private:
  JsonField(std::shared_ptr<const nlohmann::json> value, std::string path, std::string remark);
  JsonField member(std::string_view key, const nlohmann::json& value) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string path_;
  std::string remark_;
};

}  // namespace statecache::model
