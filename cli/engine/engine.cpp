#include "cli/engine/engine.h"

#include <curl/curl.h>

#include "cli/tokens.h"
#include "manifest/json.h"
#include "util/ca_bundle.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxAnswerBytes = 64 << 20;
constexpr long kConnectTimeoutMs = 10'000;

size_t append_to(const char* data, size_t, size_t bytes, void* answer) {
  auto& text = *static_cast<std::string*>(answer);
  return text.append(data, bytes).size() > kMaxAnswerBytes ? 0 : bytes;
}

// Servers put it in one of these places.
std::string message_in(const std::string& answer) {
  const auto parsed = model::parse_json(answer);
  const Json json = parsed ? *parsed : Json();
  const Json& error = json.contains("error") ? json["error"] : json;
  const Json& message = error.contains("message") ? error["message"] : error;
  return util::printable((message.is_string() ? message.get<std::string>() : answer).substr(0, 300));
}

}  // namespace

Result<Json> Engine::call(std::string_view path, const Json& body) const {
  const std::string url = url_ + std::string(path);
  const std::string request = body.dump();
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Content-Type: application/json"), curl_slist_free_all);
  std::string answer;
  const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(curl.get(), option, value); };
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_CONNECTTIMEOUT_MS, kConnectTimeoutMs);
  set(CURLOPT_TIMEOUT_MS, static_cast<long>(timeout_.count()));
  set(CURLOPT_WRITEFUNCTION, append_to);
  set(CURLOPT_WRITEDATA, &answer);
  if (const char* bundle = util::find_ca_bundle(curl_version_info(CURLVERSION_NOW)->cainfo)) {
    set(CURLOPT_CAINFO, bundle);
  }
  if (!api_key_.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, api_key_.c_str());
  }
  if (!body.is_null()) {
    set(CURLOPT_POSTFIELDS, request.c_str());
  }
  if (const CURLcode code = curl_easy_perform(curl.get()); code != CURLE_OK) {
    return util::fail(ErrorCode::Unavailable, "the engine didn't answer {}: {}", path,
                      curl_easy_strerror(code));
  }
  long status = 0;
  curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &status);
  auto json = model::parse_json(answer);
  if (status != 200 || !json) {
    return util::fail(ErrorCode::Refused, "the engine answered {} with {}: {}{}", path, status,
                      message_in(answer), status == 401 ? "; pass its API key with --api-key-file" : "");
  }
  return json;
}

Result<Engine> Engine::connect(std::string url, std::string api_key, std::string model,
                               std::chrono::milliseconds timeout) {
  url = url.find("://") == std::string::npos ? "http://" + url : url;
  if (!url.starts_with("http://") && !url.starts_with("https://")) {
    return util::invalid("--url must begin with http:// or https://");
  }
  for (const std::string_view ending : {"/", "/completions", "/chat", "/v1"}) {
    url.resize(url.size() - (url.ends_with(ending) ? ending.size() : 0));
  }
  Engine engine;
  engine.url_ = std::move(url);
  engine.api_key_ = std::move(api_key);
  engine.model_ = std::move(model);
  engine.timeout_ = timeout;
  if (engine.model_.empty()) {
    SC_ASSIGN(const Json listed, engine.call("/v1/models", {}));
    const Json models = listed.contains("data") ? listed["data"] : Json();
    if (!models.is_array() || models.size() != 1 || !models[0].contains("id") ||
        !models[0]["id"].is_string()) {
      return util::invalid("the engine lists {} models, so give --model", models.size());
    }
    engine.model_ = models[0]["id"];
  }
  return engine;
}

Status Engine::prefill(Json body) const {
  body.emplace("model", model_);
  body.update({{"max_tokens", 1}, {"stream", false}});
  body.erase("max_completion_tokens");
  body.erase("stream_options");
  SC_TRY(call(body.contains("messages") ? "/v1/chat/completions" : "/v1/completions", body));
  return {};
}

std::optional<std::vector<uint32_t>> Engine::tokenize(Json body) const {
  body.emplace("model", model_);
  const auto tokens_for = [&](const Json& request) -> std::optional<std::vector<uint32_t>> {
    const auto answer = call("/tokenize", request);
    const auto tokens = answer ? parse_tokens(util::as_bytes(answer->dump())) : answer.error();
    return tokens ? std::optional(tokens->front()) : std::nullopt;
  };
  if (auto tokens = tokens_for(body)) {
    return tokens;
  }
  // llama.cpp takes two steps, and other names.
  const auto text = body.contains("messages") ? call("/apply-template", body) : body;
  return text && text->contains("prompt")
             ? tokens_for({{"model", model_}, {"content", (*text)["prompt"]}, {"add_special", true}})
             : std::nullopt;
}

}  // namespace statecache::cli
