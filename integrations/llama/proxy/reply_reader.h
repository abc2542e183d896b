// Follows a server's reply on its way to the client, in any of its APIs, streamed or not. For one thread.
#pragma once

#include <chrono>

#include "llama/proxy/messages_reply.h"

namespace statecache::proxy {

// Tokens of one prompt, as far as the reply told them.
struct Usage {
  std::optional<uint64_t> prompt;
  std::optional<uint64_t> reused;
  std::optional<uint64_t> generated;
  double prefill_seconds = 0;  // for those of the prompt that weren't reused; 0 if it isn't told
};

// What the proxy had the server compute before it sent the request. The server counts that as reused.
struct OwnPrefill {
  uint64_t reused_tokens = 0;  // what the slot had before it
  std::chrono::duration<double, std::milli> time{};
};

class ReplyReader {
 public:
  ReplyReader(std::optional<OwnPrefill> own_prefill, bool answers_messages);

  bool changes_body() const { return own_prefill_ || messages_; }
  // Takes the next piece of the body, and gives what to send.
  std::string pass(std::string_view piece, bool is_last);
  // With the proxy's own prefill counted as computed.
  const Usage& usage() const { return usage_; }

 private:
  std::string pass_line(std::string_view line);
  std::string pass_document();
  void read_figures(Json& reply);
  void read_timings(Json& timings);
  void read_usage(Json& usage);
  uint64_t correct(Json& reused) const;

  std::optional<OwnPrefill> own_prefill_;
  std::optional<MessagesReply> messages_;
  std::string pending_;  // a line of a stream, or all of any other body
  Usage usage_;
};

}  // namespace statecache::proxy
