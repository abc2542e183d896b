#include "manifest/json.h"

#include <algorithm>
#include <vector>

#include "manifest/limits.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache::model {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxReasonBytes = 200;

Error syntax_error(std::string_view text, size_t offset, std::string_view reason) {
  const std::string_view before = text.substr(0, offset);
  const size_t line_start = before.rfind('\n') + 1;  // 0 if there is none
  return util::invalid("invalid JSON at line {}, column {}: {}",
                       std::count(before.begin(), before.end(), '\n') + 1, before.size() - line_start + 1,
                       util::printable(reason.substr(0, kMaxReasonBytes)));
}

// For the commonest slips, where the library would name only the token that it expected.
std::string_view in_plain_words(std::string_view reason, std::string_view text, size_t offset) {
  const char found = offset < text.size() ? text[offset] : '\0';
  const size_t last = text.substr(0, offset).find_last_not_of(" \t\r\n");
  if (reason.starts_with("unexpected") && (found == ']' || found == '}') && last != std::string_view::npos &&
      text[last] == ',') {
    return "a trailing comma comes before this bracket; remove it";
  }
  if (reason.starts_with("invalid literal") && (found == '/' || found == '#')) {
    return "JSON has no comments; remove this one";
  }
  return reason;
}

// The library's own builder keeps the last of two equal keys, and its callback form takes quadratic time.
class StrictBuilder {
 public:
  StrictBuilder(std::string_view text, Json& root) : text_(text), root_(root) {}

  const Error& error() const { return error_; }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(Json::binary_t& value) { return add(std::move(value)); }
  bool start_object(size_t /*size*/) { return open(Json::object()); }
  bool start_array(size_t /*size*/) { return open(Json::array()); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(std::string& name) {
    if (levels_.back().container->contains(name)) {
      error_ = util::invalid("{}duplicate key {}", place(), util::quote(name));
      return false;
    }
    levels_.back().key = std::move(name);
    return true;
  }

  bool parse_error(size_t bytes_read, const std::string& /*token*/, const Json::exception& exception) {
    // Drops the exception's id, and its position and context where it has them.
    std::string_view reason = exception.what();
    reason.remove_prefix(reason.find("] ") + 2);
    if (const size_t dash = reason.find(" - "); dash != std::string_view::npos) {
      reason.remove_prefix(dash + 3);
    }
    const size_t offset = std::max<size_t>(bytes_read, 1) - 1;
    error_ = syntax_error(text_, offset, in_plain_words(reason, text_, offset));
    return false;
  }

 private:
  struct Level {
    Json* container = nullptr;
    std::string key;  // of the member being read
  };

  Json& next_slot() {
    if (levels_.empty()) {
      return root_;
    }
    Level& level = levels_.back();
    return level.container->is_array() ? level.container->emplace_back() : (*level.container)[level.key];
  }

  bool add(Json value) {
    next_slot() = std::move(value);
    return true;
  }

  bool open(Json container) {
    if (levels_.size() == kMaxJsonDepth) {
      error_ = util::invalid("{}the JSON nests deeper than {} levels", place(), kMaxJsonDepth);
      return false;
    }
    Json& slot = next_slot();
    slot = std::move(container);
    levels_.push_back({&slot, {}});
    return true;
  }

  bool close() {
    levels_.pop_back();
    return true;
  }

  // The path to the innermost open container, as the start of a message.
  std::string place() const {
    std::string path;
    for (size_t i = 0; i + 1 < levels_.size(); ++i) {
      const Level& level = levels_[i];
      path += level.container->is_array() ? fmt::format("[{}]", level.container->size() - 1)
                                          : fmt::format("{}{}", i == 0 ? "" : ".", level.key);
    }
    return path.empty() ? "" : util::printable(path.substr(0, kMaxReasonBytes)) + ": ";
  }

  std::string_view text_;
  Json& root_;
  std::vector<Level> levels_;
  Error error_;
};

}  // namespace

Result<nlohmann::json> parse_json(std::string_view text) {
  // The library would take a NUL for the end of the text.
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos) {
    return syntax_error(text, nul, "a NUL byte");
  }
  Json root;
  StrictBuilder builder(text, root);
  if (!Json::sax_parse(text.begin(), text.end(), &builder)) {
    return builder.error();
  }
  return root;
}

}  // namespace statecache::model
