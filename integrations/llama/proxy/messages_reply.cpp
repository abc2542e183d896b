#include "llama/proxy/messages_reply.h"

#include <utility>

namespace statecache::proxy {
namespace {

const Json& first_choice(const Json& reply) {
  static const Json none;
  const Json::array_t& choices = items_of(member(reply, "choices"));
  return choices.empty() ? none : choices.front();
}

Json message_of(const Json& reply, uint64_t prompt_tokens, uint64_t reused_tokens,
                uint64_t generated_tokens) {
  const Json usage = {{"cache_read_input_tokens", reused_tokens},
                      {"input_tokens", prompt_tokens - reused_tokens},
                      {"output_tokens", generated_tokens}};
  return {{"id", member(reply, "id")},
          {"type", "message"},
          {"role", "assistant"},
          {"content", Json::array()},
          {"model", member(reply, "model")},
          {"stop_reason", nullptr},
          {"stop_sequence", nullptr},
          {"usage", usage}};
}

Json thinking_block(const std::string& text) {
  return {{"type", "thinking"}, {"thinking", text}, {"signature", ""}};
}

Json text_block(const std::string& text) {
  return {{"type", "text"}, {"text", text}};
}

Json tool_block(const Json& call, const Json& input) {
  return {{"type", "tool_use"},
          {"id", member(call, "id")},
          {"name", member(member(call, "function"), "name")},
          {"input", input.is_object() ? input : Json::object()}};
}

std::string arguments_of(const Json& call) {
  return text_of(member(member(call, "function"), "arguments"));
}

}  // namespace

void MessagesReply::ask_for_details(Json& chat_request) {
  chat_request["return_progress"] = true;  // the first event has the prompt's figures
  chat_request["stream_options"] = {{"include_usage", true}};
}

void MessagesReply::note_ending(const Json& reply) {
  if (const std::string reason = text_of(member(first_choice(reply), "finish_reason")); !reason.empty()) {
    ending_["stop_reason"] = reason == "length"       ? "max_tokens"
                             : reason == "tool_calls" ? "tool_use"
                                                      : "end_turn";
  }
}

std::string MessagesReply::of_completion(const Json& completion) {
  const Json& usage = member(completion, "usage");
  Json reply = message_of(completion, count_of(member(usage, "prompt_tokens")),
                          count_of(member(member(completion, "timings"), "cache_n")),
                          count_of(member(usage, "completion_tokens")));
  const Json& message = member(first_choice(completion), "message");
  if (const std::string thinking = text_of(member(message, "reasoning_content")); !thinking.empty()) {
    reply["content"].push_back(thinking_block(thinking));
  }
  if (const std::string text = text_of(member(message, "content")); !text.empty()) {
    reply["content"].push_back(text_block(text));
  }
  for (const Json& call : items_of(member(message, "tool_calls"))) {
    reply["content"].push_back(tool_block(call, parse_json(arguments_of(call))));
  }
  note_ending(completion);
  reply.update(ending_);
  return to_text(reply);
}

std::string MessagesReply::of_chunk(const Json& chunk) {
  if (chunk.contains("error")) {
    return "event: error\ndata: " + to_text(chunk["error"]) + "\n\n";
  }
  const Json& progress = member(chunk, "prompt_progress");
  const Json& usage = member(chunk, "usage");
  const Json& delta = member(first_choice(chunk), "delta");
  // The chunk that names the role comes before the first one with figures.
  if (!has_started_ && (progress.is_object() || !delta.contains("role"))) {
    has_started_ = true;
    emit("message_start", {{"message", message_of(chunk, count_of(member(progress, "total")),
                                                  count_of(member(progress, "cache")), 0)}});
  }
  add_delta(delta);
  note_ending(chunk);
  if (usage.is_object()) {
    end_block();
    emit("message_delta",
         {{"delta", ending_}, {"usage", {{"output_tokens", member(usage, "completion_tokens")}}}});
    emit("message_stop", Json::object());
  }
  return std::exchange(events_, "");
}

void MessagesReply::add_delta(const Json& delta) {
  if (const std::string thinking = text_of(member(delta, "reasoning_content")); !thinking.empty()) {
    continue_block("thinking", thinking_block(""), {{"type", "thinking_delta"}, {"thinking", thinking}});
  }
  if (const std::string text = text_of(member(delta, "content")); !text.empty()) {
    continue_block("text", text_block(""), {{"type", "text_delta"}, {"text", text}});
  }
  for (const Json& call : items_of(member(delta, "tool_calls"))) {
    continue_block("tool " + to_text(member(call, "index")), tool_block(call, {}),
                   {{"type", "input_json_delta"}, {"partial_json", arguments_of(call)}});
  }
}

void MessagesReply::continue_block(const std::string& name, Json block, Json delta) {
  if (name != open_block_) {
    end_block();
    open_block_ = name;
    emit("content_block_start", {{"index", blocks_}, {"content_block", std::move(block)}});
  }
  emit("content_block_delta", {{"index", blocks_}, {"delta", std::move(delta)}});
}

void MessagesReply::end_block() {
  if (open_block_ == "thinking") {
    emit("content_block_delta",
         {{"index", blocks_}, {"delta", {{"type", "signature_delta"}, {"signature", ""}}}});
  }
  if (!std::exchange(open_block_, "").empty()) {
    emit("content_block_stop", {{"index", blocks_++}});
  }
}

void MessagesReply::emit(const char* type, const Json& fields) {
  Json event = {{"type", type}};
  event.update(fields);
  events_ += std::string("event: ") + type + "\ndata: " + to_text(event) + "\n\n";
}

}  // namespace statecache::proxy
