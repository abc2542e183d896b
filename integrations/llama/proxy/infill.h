// How a server builds the prompt of an /infill request. It has no endpoint that tells. A plain value.
#pragma once

#include "llama/proxy/server.h"

namespace statecache::proxy {

class InfillTemplate {
 public:
  struct Limits {
    int64_t context_tokens = 0;
    int64_t batch_tokens = 0;
    int64_t predicted_tokens = 0;  // the server's --n-predict
  };

  // Leave it in a slot, and give that slot's tokens to learn().
  static Json sample_request();
  static Result<InfillTemplate> learn(const Server& server, Tokens sample, const Limits& limits);

  Result<Tokens> prompt_of(const Server& server, const Json& body) const;

 private:
  Result<Tokens> context_of(const Server& server, const Json& files) const;

  Limits limits_;
  Tokens repository_header_;
  std::optional<uint32_t> file_mark_;
  Tokens start_;  // the token that starts a text, if the model has one
  uint32_t prefix_mark_ = 0;
  uint32_t suffix_mark_ = 0;
  uint32_t middle_mark_ = 0;
  bool starts_with_suffix_ = false;
};

}  // namespace statecache::proxy
