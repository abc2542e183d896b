#include "llama/proxy/chat_requests.h"

#include <algorithm>

namespace statecache::proxy {
namespace {

constexpr int kDefaultMaxTokens = 4096;
constexpr int kDefaultThinkingTokens = 10000;

std::string type_of(const Json& part) {
  return text_of(member(part, "type"));
}

Json text_part(const Json& text) {
  return {{"type", "text"}, {"text", text_of(text)}};
}

Json image_part(const std::string& url) {
  return {{"type", "image_url"}, {"image_url", {{"url", url}}}};
}

Json tool_call(const Json& id, const Json& name, const std::string& arguments) {
  return {{"id", text_of(id)},
          {"type", "function"},
          {"function", {{"name", text_of(name)}, {"arguments", arguments}}}};
}

Json tool_result(const Json& call_id, Json content) {
  return {{"role", "tool"}, {"tool_call_id", text_of(call_id)}, {"content", std::move(content)}};
}

Json object_or_empty(const Json& value) {
  return value.is_null() ? Json::object() : value;
}

void copy_if_given(const Json& value, Json& chat, const char* name) {
  if (!value.is_null()) {
    chat[name] = value;
  }
}

// Claude Code starts its system prompt with a checksum of the request. The server masks it, to keep the
// prefix.
std::string without_checksum(std::string text) {
  constexpr std::string_view kField = "cch=";
  constexpr size_t kDigits = 5;
  const size_t field =
      text.starts_with("x-anthropic-billing-header:") ? text.find(kField) : std::string::npos;
  if (const size_t digits = field + kField.size();
      field != std::string::npos && text.find(';', digits) == digits + kDigits) {
    text.replace(digits, kDigits, kDigits, 'f');
  }
  return text;
}

std::string system_text(const Json& system) {
  std::string text = without_checksum(text_of(system));
  for (const Json& block : items_of(system)) {
    text += type_of(block) == "text" ? without_checksum(text_of(member(block, "text"))) : "";
  }
  return text;
}

Json image_of_block(const Json& block) {
  const Json& source = member(block, "source");
  return image_part(type_of(source) == "url" ? text_of(member(source, "url"))
                                             : "data:" + text_of(member(source, "media_type")) + ";base64," +
                                                   text_of(member(source, "data")));
}

// One string, unless it has more than text.
Json content_of_result(const Json& content, bool keeps_only_text) {
  std::string text = text_of(content);
  Json parts = Json::array();
  for (const Json& block : items_of(content)) {
    if (const std::string type = type_of(block); type == "text") {
      text += text_of(member(block, "text"));
      parts.push_back(text_part(member(block, "text")));
    } else if (type == "image") {
      parts.push_back(image_of_block(block));
    } else if (type == "tool_reference") {
      parts.push_back({{"type", type}, {"name", text_of(member(block, "tool_name"))}});
    }
  }
  const bool is_text =
      std::ranges::all_of(items_of(parts), [](const Json& part) { return type_of(part) == "text"; });
  return keeps_only_text || is_text ? Json(text) : parts;
}

// Its tool results follow it, as messages of their own.
void add_blocks(const Json& message, bool is_for_older_server, Json& messages) {
  Json made = {{"role", text_of(member(message, "role"))}, {"content", ""}};
  Json parts;
  Json calls;
  Json results;
  std::string reasoning;
  for (const Json& block : items_of(member(message, "content"))) {
    if (const std::string type = type_of(block); type == "text") {
      parts.push_back(block);
    } else if (type == "image") {
      parts.push_back(image_of_block(block));
    } else if (type == "thinking") {
      reasoning += text_of(member(block, "thinking"));
    } else if (type == "tool_use") {
      calls.push_back(tool_call(member(block, "id"), member(block, "name"),
                                to_text(object_or_empty(member(block, "input")))));
    } else if (type == "tool_result") {
      results.push_back(tool_result(member(block, "tool_use_id"),
                                    content_of_result(member(block, "content"), is_for_older_server)));
    }
  }
  copy_if_given(parts, made, "content");
  copy_if_given(calls, made, "tool_calls");
  copy_if_given(reasoning.empty() ? Json() : Json(reasoning), made, "reasoning_content");
  if (!parts.empty() || !calls.empty() || !reasoning.empty()) {
    messages.push_back(std::move(made));
  }
  for (const Json& result : items_of(results)) {
    messages.push_back(result);
  }
}

Json parts_of_item(const Json& content) {
  Json parts = content.is_string() ? Json::array({text_part(content)}) : Json::array();
  for (const Json& part : items_of(content)) {
    if (const std::string type = type_of(part); type == "input_image") {
      parts.push_back(image_part(text_of(member(part, "image_url"))));
    } else {
      parts.push_back(type == "refusal" ? part : text_part(member(part, "text")));
    }
  }
  return parts;
}

// A reply's reasoning, text and calls are separate items, and one message.
Json& assistant_message(Json& messages) {
  if (messages.empty() || text_of(member(messages.back(), "role")) != "assistant") {
    messages.push_back({{"role", "assistant"}});
  }
  return messages.back();
}

void add_item(const Json& item, Json& messages) {
  const std::string type = type_of(item);
  const Json& content = member(item, "content");
  if (type == "function_call") {
    assistant_message(messages)["tool_calls"].push_back(
        tool_call(member(item, "call_id"), member(item, "name"), text_of(member(item, "arguments"))));
  } else if (type == "function_call_output") {
    const Json& output = member(item, "output");
    messages.push_back(
        tool_result(member(item, "call_id"), output.is_string() ? output : parts_of_item(output)));
  } else if (type == "reasoning") {
    Json& message = assistant_message(messages);
    message.emplace("content", Json::array());
    message["reasoning_content"] = items_of(content).empty() ? "" : text_of(member(content.front(), "text"));
  } else if (text_of(member(item, "role")) == "assistant") {
    Json& parts = assistant_message(messages)["content"];
    for (Json& part : parts_of_item(content)) {
      parts.push_back(std::move(part));
    }
  } else {
    messages.push_back({{"role", member(item, "role")}, {"content", parts_of_item(content)}});
  }
}

void add_extra_params(const Json& body, Json& chat) {
  chat.erase("extra_params");
  if (const Json& extra = member(body, "extra_params"); extra.is_object()) {
    chat.update(extra);
  }
}

}  // namespace

Json chat_of_messages(const Json& body, bool is_for_older_server) {
  Json messages = Json::array();
  if (const Json& system = member(body, "system"); !system.is_null()) {
    messages.push_back({{"role", "system"}, {"content", system_text(system)}});
  }
  for (const Json& message : items_of(member(body, "messages"))) {
    if (member(message, "content").is_array()) {
      add_blocks(message, is_for_older_server, messages);
    } else if (message.contains("content") || text_of(member(message, "role")) != "assistant") {
      messages.push_back(message);
    }
  }
  Json chat = {{"max_tokens", kDefaultMaxTokens}};
  for (const char* name : {"max_tokens", "temperature", "top_p", "top_k", "stream", "chat_template_kwargs",
                           "id_slot", "cache_salt"}) {
    copy_if_given(member(body, name), chat, name);
  }
  copy_if_given(member(body, "stop_sequences"), chat, "stop");
  copy_if_given(member(member(body, "output_config"), "effort"), chat, "reasoning_effort");
  if (const Json& thinking = member(body, "thinking"); type_of(thinking) == "enabled") {
    chat["thinking_budget_tokens"] = kDefaultThinkingTokens;
    copy_if_given(member(thinking, "budget_tokens"), chat, "thinking_budget_tokens");
  }
  if (const std::string choice = type_of(member(body, "tool_choice")); choice == "any" || choice == "tool") {
    chat["tool_choice"] = "required";
  }
  for (const Json& tool : items_of(member(body, "tools"))) {
    Json function = {{"name", text_of(member(tool, "name"))},
                     {"description", text_of(member(tool, "description"))},
                     {"parameters", object_or_empty(member(tool, "input_schema"))}};
    Json made = {{"type", "function"}, {"function", std::move(function)}};
    copy_if_given(member(tool, "defer_loading"), made, "defer_loading");
    chat["tools"].push_back(std::move(made));
  }
  if (body.contains("messages")) {
    chat["messages"] = std::move(messages);
  }
  add_extra_params(body, chat);
  return chat;
}

Json chat_of_responses(const Json& body) {
  Json chat = Json::object();
  for (const auto& [name, value] : body.items()) {
    if (name != "input" && name != "instructions" && name != "tools" && name != "reasoning" &&
        name != "text") {
      chat[name] = value;
    }
  }
  copy_if_given(member(member(body, "reasoning"), "effort"), chat, "reasoning_effort");
  if (const Json& format = member(member(body, "text"), "format"); type_of(format) == "json_schema") {
    chat["response_format"] = {{"type", "json_schema"}, {"json_schema", format}};
  } else {
    copy_if_given(format, chat, "response_format");
  }
  Json tools;
  for (Json tool : items_of(member(body, "tools"))) {
    if (type_of(tool) == "function") {
      tool.erase("type");
      tool.emplace("strict", true);
      tools.push_back({{"type", "function"}, {"function", std::move(tool)}});
    }
  }
  copy_if_given(tools, chat, "tools");

  Json messages = Json::array();
  if (body.contains("instructions")) {
    messages.push_back({{"role", "system"}, {"content", text_of(body["instructions"])}});
  }
  const Json& input = member(body, "input");
  if (input.is_string()) {
    messages.push_back({{"role", "user"}, {"content", input}});
  }
  for (const Json& item : items_of(input)) {
    add_item(item, messages);
  }
  chat["messages"] = std::move(messages);
  add_extra_params(body, chat);
  return chat;
}

}  // namespace statecache::proxy
