// Turns a chat completion into a reply of Anthropic's /v1/messages. Older servers can't be told which slot a
// request to that endpoint must use, so there the proxy asks for a chat completion. For one thread.
#pragma once

#include "llama/proxy/json.h"

namespace statecache::proxy {

class MessagesReply {
 public:
  // Adds the fields that make the server tell all that the reply needs.
  static void ask_for_details(Json& chat_request);

  std::string of_completion(const Json& completion);
  // The events for one chunk of a stream.
  std::string of_chunk(const Json& chunk);

 private:
  void note_ending(const Json& reply);
  void add_delta(const Json& delta);
  void continue_block(const std::string& name, Json block, Json delta);
  void end_block();
  void emit(const char* type, const Json& fields);

  std::string events_;
  bool has_started_ = false;
  std::string open_block_;  // "thinking", "text", or "tool N"; empty for none
  int blocks_ = 0;
  Json ending_ = {{"stop_reason", nullptr}, {"stop_sequence", nullptr}};
};

}  // namespace statecache::proxy
