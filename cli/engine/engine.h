// An engine's OpenAI-compatible server, over HTTP. For one thread at a time.
#pragma once

#include <chrono>
#include <nlohmann/json.hpp>
#include <optional>

#include "statecache/error.h"

namespace statecache::cli {

class Engine {
 public:
  // The URL may end in /v1. Without a model's name, it asks the server, which must have only one.
  static Result<Engine> connect(std::string url, std::string api_key, std::string model,
                                std::chrono::milliseconds timeout);

  // Has it compute a request with `messages` or `prompt`, and predict one token.
  Status prefill(nlohmann::json body) const;
  // The tokens of that request, if the server tells them.
  std::optional<std::vector<uint32_t>> tokenize(nlohmann::json body) const;

 private:
  // A GET for a null body.
  Result<nlohmann::json> call(std::string_view path, const nlohmann::json& body) const;

  std::string url_;
  std::string api_key_;
  std::string model_;
  std::chrono::milliseconds timeout_{};
};

}  // namespace statecache::cli
