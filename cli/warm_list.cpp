#include "cli/warm_list.h"

#include <filesystem>
#include <set>

#include "cli/files.h"
#include "manifest/json.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/text_file.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using Json = nlohmann::json;

// With the line ends that a program gets when it reads the file as text.
Result<std::string> text_of(std::string_view content) {
  SC_ASSIGN(const std::string raw, util::decode_text(content));
  std::string text;
  for (size_t at = 0; at < raw.size(); ++at) {
    if (raw.compare(at, 2, "\r\n") != 0) {
      text += raw[at] == '\r' ? '\n' : raw[at];
    }
  }
  if (text.find('\0') != std::string::npos || !util::is_utf8(text)) {
    return util::invalid("it isn't text in UTF-8 or UTF-16");
  }
  return text;
}

std::vector<std::string_view> lines_of(std::string_view text) {
  std::vector<std::string_view> lines;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.find('\n', begin), text.size());
    lines.push_back(text.substr(begin, end - begin));
  }
  return lines;
}

std::string title_of(const Json& text) {
  return util::quote(text.is_string() ? util::trim(text.get_ref<const std::string&>()) : text.dump());
}

Result<WarmItem> item_of(Json value) {
  if (value.is_string() && !util::trim(value.get_ref<const std::string&>()).empty()) {
    return WarmItem{title_of(value), {{"messages", Json::array({{{"role", "system"}, {"content", value}}})}}};
  }
  // With both fields it is sent as a chat, so its messages must be valid.
  if (!value.contains("messages") && value.contains("prompt") && value["prompt"].is_string()) {
    return WarmItem{title_of(value["prompt"]), value};
  }
  if (value.contains("messages") && value["messages"].is_array() && !value["messages"].empty() &&
      value["messages"][0].is_object()) {
    return WarmItem{title_of(value["messages"][0].value("content", Json())), value};
  }
  return util::invalid(R"(it is {}; expected a text, or an object with "messages" or "prompt")",
                       util::quote(value.dump()));
}

Result<Json> parse_values(std::string_view text) {
  auto whole = model::parse_json(text);
  const std::vector<std::string_view> lines = lines_of(text);
  if (whole || text.starts_with('[') || !model::parse_json(lines.empty() ? "" : lines.front())) {
    return !whole || whole->is_array() ? std::move(whole) : Json::array({*whole});
  }
  Json values = Json::array();
  for (size_t line = 0; line < lines.size(); ++line) {
    if (const std::string_view own = util::trim(lines[line]); !own.empty()) {
      auto value = model::parse_json(own);
      if (!value) {
        return util::invalid("in line {}, {}", line + 1, value.error().message);
      }
      values.push_back(*std::move(value));
    }
  }
  return values;
}

Json split_texts(std::string_view text) {
  std::vector<std::string> parts(1);
  for (const std::string_view line : lines_of(text)) {
    if (util::trim(line) == "---") {
      parts.emplace_back();
    } else {
      parts.back().append(line).append("\n");
    }
  }
  Json texts = Json::array();
  for (const std::string& part : parts) {
    if (!util::trim(part).empty()) {
      texts.push_back(util::trim(part));
    }
  }
  return texts;
}

// A prompt may well begin with a bracket, but not with a bracket and a quote.
bool looks_like_json(std::string_view text) {
  const size_t quote = text.find_first_not_of("[{ \t\n");
  return quote > 0 && quote < text.size() && text[quote] == '"';
}

Result<std::vector<WarmItem>> items_of(Json values) {
  if (values.empty() || values.size() > kMaxWarmItems) {
    return util::invalid("it has {} prompts, expected 1 to {}", values.size(), kMaxWarmItems);
  }
  std::vector<WarmItem> items;
  for (Json& value : values) {
    auto item = item_of(std::move(value));
    if (!item) {
      return util::invalid("prompt {}: {}", items.size() + 1, item.error().message);
    }
    items.push_back(*std::move(item));
  }
  return items;
}

Result<Json> load_directory(const std::string& path) {
  std::set<std::string> files;
  std::error_code error;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(path, error)) {
    if (!entry.path().filename().string().starts_with('.') && entry.is_regular_file(unreadable)) {
      files.insert(entry.path());
    }
  }
  if (error) {
    return in_file(path, util::invalid("{}", error.message()));
  }
  Json texts = Json::array();
  size_t bytes = 0;
  for (const std::string& file : files) {
    SC_ASSIGN(const std::string content, read_small_file(file, kMaxWarmBytes));
    if ((bytes += content.size()) > kMaxWarmBytes) {
      return in_file(
          path, util::invalid("its files have more than the limit of {}", util::format_bytes(kMaxWarmBytes)));
    }
    const auto text = text_of(content);
    if (!text || util::trim(*text).empty()) {
      return in_file(file, text ? util::invalid("it is empty") : text.error());
    }
    texts.push_back(util::trim(*text));
  }
  return texts;
}

}  // namespace

Result<std::vector<WarmItem>> parse_warm_list(std::string_view content, std::string_view name) {
  SC_ASSIGN(const std::string whole, text_of(content));
  const std::string_view text = util::trim(whole);
  const bool is_json = name.ends_with(".json") || name.ends_with(".jsonl") || looks_like_json(text);
  SC_ASSIGN(Json values, is_json && !text.empty() ? parse_values(text) : split_texts(text));
  return items_of(std::move(values));
}

Result<std::vector<WarmItem>> load_warm_list(const std::string& path) {
  Result<std::vector<WarmItem>> items = std::vector<WarmItem>();
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) {
    SC_ASSIGN(Json texts, load_directory(path));
    items = items_of(std::move(texts));
  } else {
    SC_ASSIGN(const std::string content, read_small_file(path, kMaxWarmBytes));
    items = parse_warm_list(content, util::to_lower(path));
  }
  return items ? std::move(items) : in_file(path, items.error());
}

}  // namespace statecache::cli
