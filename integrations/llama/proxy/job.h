// A request that takes a slot, as the proxy understands it. For one thread.
#pragma once

#include "llama/proxy/counters.h"
#include "llama/proxy/slot_content.h"

namespace statecache::proxy {

enum class Api : uint8_t { Completion, Infill, Chat, Messages, Responses, Unknown };

class Job {
 public:
  // Borrows the request. A body that isn't a JSON object makes the API unknown.
  Job(Api api, const Request& request, bool takes_message_fields);

  // Has the server tokenize the prompt. It fails only if no answer comes.
  Status find_prompt(const Server& server, const Examined& cache);

  Api api() const { return api_; }
  const Request& request() const { return request_; }
  const Query& query() const { return query_; }
  // The options as the server will see them, which for the other chat APIs is as a chat completion's.
  const Json& fields() const { return converted_.is_null() ? body_ : converted_; }
  std::optional<Bypass> bypass() const { return bypass_; }
  // An error if the request's own options are bad, and then it mustn't be served.
  const Result<StoreTerms>& terms() const { return terms_; }

  bool is_malformed() const { return is_malformed_; }  // so the server will refuse it
  bool is_chat() const { return api_ == Api::Chat || api_ == Api::Messages || api_ == Api::Responses; }
  bool opens_reply() const;  // rather than going on with one that the client has begun
  bool reuses(const Examined& cache) const;
  bool shifts_chunks(const Examined& cache) const;
  std::optional<uint32_t> named_slot() const;
  uint32_t prompts() const;
  uint32_t completions() const;  // of each prompt

  // The request to send, with those of llama.cpp's options set.
  struct Outgoing {
    Request request;
    bool is_chat_for_messages = false;
  };
  Outgoing with(const Json& options, bool takes_message_fields);

 private:
  void take_terms();
  Result<Tokens> tokenize(const Server& server, const Examined& cache);

  Api api_;
  const Request& request_;
  bool is_malformed_ = false;
  Json body_;  // without the proxy's own options
  bool had_own_options_ = false;
  Result<StoreTerms> terms_ = StoreTerms();
  Json converted_;
  Query query_;
  std::optional<Bypass> bypass_;
};

}  // namespace statecache::proxy
