// Targets for llama.cpp's slot files and sequence data, and for the requests and replies that the proxy
// reads.
#include <array>

#include "fuzz/checks.h"
#include "llama/proxy/chat_requests.h"
#include "llama/proxy/reply_reader.h"
#include "llama/state_format.h"

namespace statecache::test {
namespace {

// The translator copies from these offsets without another check.
void require_inside(const llama::ContextMap& map, const llama::ContextFormat& format, size_t bytes) {
  for (size_t part = 0; part < map.parts.size(); ++part) {
    const auto& runs = part < format.attention.size() ? format.attention[part].runs : format.recurrent;
    const auto& [positions, offsets] = map.parts[part];
    require(offsets.size() <= runs.size(), "a part has more runs than its format");
    for (size_t run = 0; run < offsets.size(); ++run) {
      require(offsets[run] <= bytes && positions.size() * runs[run].row_bytes <= bytes - offsets[run],
              "a run lies outside its state");
    }
  }
}

bool parse_llama_state(util::Bytes input) {
  const auto state = llama::discover_state(input);
  if (!taken(state)) {
    return false;
  }
  for (size_t context = 0; context < state->format.contexts.size(); ++context) {
    const llama::ContextFormat& format = state->format.contexts[context];
    require_inside(state->map.contexts[context], format, input.size());
    for (const llama::CheckpointMap& checkpoint : state->map.checkpoints) {
      require_inside(checkpoint.contexts[context], format, input.size());
    }
  }
  require(taken(llama::parse_state(input, state->format)), "a state doesn't fit its own format");
  return true;
}

std::string state_of(const llama::StateFormat& format) {
  constexpr std::array<uint32_t, 3> kTokens = {5, 6, 7};
  const std::vector<uint64_t> window_cells(format.contexts.size(), 2);
  std::string state(llama::write_state(format, kTokens.size(), window_cells, kTokens.data(), nullptr).bytes,
                    'v');
  llama::write_state(format, kTokens.size(), window_cells, kTokens.data(),
                     reinterpret_cast<std::byte*>(state.data()));
  return state;
}

Seeds llama_state_seeds() {
  const llama::Run run{.type = 1, .row_bytes = 4};
  const llama::AttentionPart part{.layers = 1, .runs = {run, run}};
  const llama::AttentionPart transposed{.is_transposed = true, .layers = 1, .runs = {run, {1, 4, 2}}};
  const llama::ContextFormat dense{.attention = {part}};
  const llama::ContextFormat windowed{.extra_cell_fields = 2, .attention = {transposed, transposed}};
  const llama::ContextFormat hybrid{.attention = {part}, .model_layers = 2, .recurrent = {run, run}};

  // Only a server writes checkpoints. This one leaves out the full layers, as they all do.
  const std::string partial = state_of({.contexts = {{.model_layers = 2, .recurrent = {run, run}}}});
  const std::array<uint32_t, 9> head = {0x504b4353, 1, 1, 3, 0, 2, 2, static_cast<uint32_t>(partial.size()),
                                        0};
  const std::string checkpoints =
      std::string(util::as_text(std::as_bytes(std::span(head)))) + partial + std::string(16, '\0');

  return {state_of({.contexts = {dense}}), state_of({.file_version = 2, .contexts = {windowed}}),
          state_of({.file_version = 3, .packs_tokens = true, .contexts = {hybrid, dense}}),
          state_of({.file_version = 3, .contexts = {hybrid}}) + checkpoints};
}

// The proxy refuses deeper bodies before it parses them.
bool may_nest_deeply(util::Bytes input) {
  return std::ranges::count_if(util::as_text(input), [](char c) { return c == '[' || c == '{'; }) > 256;
}

bool parse_llama_request(util::Bytes input) {
  const proxy::Json body = may_nest_deeply(input) ? proxy::Json() : proxy::parse_json(util::as_text(input));
  if (!body.is_object()) {
    return false;
  }
  for (proxy::Json chat : {proxy::chat_of_messages(body, false), proxy::chat_of_messages(body, true),
                           proxy::chat_of_responses(body)}) {
    proxy::MessagesReply::ask_for_details(chat);
    require(proxy::parse_json(proxy::to_text(chat)).is_object(), "a request becomes no object");
  }
  return true;
}

Seeds llama_request_seeds() {
  return {R"({"system": [{"type": "text", "text": "s"}], "max_tokens": 5, "stop_sequences": ["x"],
    "thinking": {"type": "enabled", "budget_tokens": 9}, "tool_choice": {"type": "any"},
    "tools": [{"name": "f", "description": "d", "input_schema": {}}], "messages": [
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "t"},
      {"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "r"},
      {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}]}]})",
          R"({"instructions": "s", "tools": [{"type": "function", "name": "f"}], "input": [
    {"role": "user", "content": [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": "u"}]},
    {"type": "reasoning", "summary": [], "content": [{"text": "t"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "r"}]})"};
}

bool parse_llama_reply(util::Bytes input) {
  if (may_nest_deeply(input)) {
    return false;
  }
  const std::string_view body = util::as_text(input);
  bool tells_usage = false;
  for (const auto& own_prefill : {std::optional<proxy::OwnPrefill>(), std::optional(proxy::OwnPrefill{2})}) {
    for (const bool answers_messages : {false, true}) {
      proxy::ReplyReader whole(own_prefill, answers_messages);
      const std::string passed = whole.pass(body, true);
      require(whole.changes_body() || passed == body, "a reply is changed without cause");
      proxy::ReplyReader in_parts(own_prefill, answers_messages);
      in_parts.pass(body.substr(0, body.size() / 2), false);
      in_parts.pass(body.substr(body.size() / 2), true);
      tells_usage = whole.usage().prompt.has_value();
    }
  }
  return tells_usage;
}

Seeds llama_reply_seeds() {
  const std::string figures = R"("usage":{"prompt_tokens":9,"completion_tokens":2,)"
                              R"("prompt_tokens_details":{"cached_tokens":5}},)"
                              R"("timings":{"cache_n":5,"prompt_n":4,"prompt_ms":1.5,"predicted_n":2}})";
  const std::string message =
      R"({"content":"a","reasoning_content":"b",)"
      R"("tool_calls":[{"index":0,"id":"1","function":{"name":"f","arguments":"{}"}}]})";
  return {R"({"choices":[{"finish_reason":"stop","message":)" + message + "}]," + figures,
          R"(data: {"prompt_progress":{"cache":5},"choices":[{"delta":)" + message + "}]}\n\n" +
              R"(data: {"choices":[{"finish_reason":"length"}],)" + figures + "\n\ndata: [DONE]\n\n",
          R"({"message":{"usage":{"cache_read_input_tokens":5,"input_tokens":4}}})"};
}

}  // namespace

std::vector<FuzzTarget> llama_targets() {
  return {{"llama_states", parse_llama_state, llama_state_seeds},
          {"llama_requests", parse_llama_request, llama_request_seeds},
          {"llama_replies", parse_llama_reply, llama_reply_seeds}};
}

}  // namespace statecache::test
