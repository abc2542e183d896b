#include "llama/server.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::proxy {
namespace {

using namespace std::chrono_literals;

// The server answers most calls between two batches, and a batch on a CPU can take minutes.
constexpr auto kCallTime = 600s;
constexpr auto kHealthTime = 10s;
constexpr auto kPrefillTime = 3600s;
constexpr uint64_t kMaxSlots = 4096;
constexpr size_t kRamProbeTokens = 8;

uint64_t count_of(const Json& value) {
  return value.is_number_unsigned() ? value.get<uint64_t>() : 0;
}

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : "";
}

}  // namespace

const Json& member(const Json& object, const char* name) {
  static const Json null;
  return object.contains(name) ? object[name] : null;
}

std::optional<Tokens> tokens_of(const Json& list) {
  if (!list.is_array()) {
    return std::nullopt;
  }
  Tokens tokens;
  for (const Json& token : list) {
    if (!token.is_number_unsigned() || token.get<uint64_t>() > INT32_MAX) {
      return std::nullopt;
    }
    tokens.push_back(token.get<uint32_t>());
  }
  return tokens;
}

Server::Server(Address address, std::string slot_directory, const std::string& api_key)
    : address_(std::move(address)),
      slot_directory_(std::move(slot_directory)),
      headers_{{"Content-Type", "application/json"}} {
  if (!api_key.empty()) {
    headers_.emplace_back("Authorization", "Bearer " + api_key);
  }
}

Result<Json> Server::call(std::string method, std::string target, std::string body,
                          std::chrono::seconds timeout, int watched_fd) const {
  const Request request{std::move(method), std::move(target), headers_, std::move(body)};
  SC_ASSIGN(const Response response, fetch(address_, request, timeout, watched_fd));
  Json answer = Json::parse(response.body, nullptr, false);
  if (response.status == 401) {
    return Error{ErrorCode::Refused, "it wants an API key: give the proxy one in LLAMA_API_KEY"};
  }
  if (response.status != 200 || answer.is_discarded()) {
    return util::fail(ErrorCode::Refused, "{} gave status {}: {}", request.target, response.status,
                      util::printable(text_of(member(member(answer, "error"), "message")).substr(0, 300)));
  }
  return answer;
}

Server Server::with_credentials(Headers credentials) const {
  Server server = *this;
  server.headers_ = std::move(credentials);
  return server;
}

Status Server::check_health() const {
  SC_TRY(call("GET", "/health", "", kHealthTime));
  return {};
}

Result<ServerFacts> Server::facts() const {
  SC_ASSIGN(const Json props, call("GET", "/props", "", kCallTime));
  SC_ASSIGN(const Json loras, call("GET", "/lora-adapters", "", kCallTime));
  ServerFacts facts{text_of(member(props, "model_path")), text_of(member(props, "build_info")),
                    text_of(member(props, "media_marker")),
                    static_cast<uint32_t>(std::min(count_of(member(props, "total_slots")), kMaxSlots)),
                    count_of(member(member(props, "default_generation_settings"), "n_ctx"))};
  for (const Json& lora : loras) {
    if (!member(lora, "scale").is_number() || lora.contains("alora_invocation_tokens")) {
      return Error{ErrorCode::Refused, "it has a LoRA that starts in the middle of a prompt"};
    }
    facts.loras.push_back({text_of(member(lora, "path")), lora["scale"].get<double>()});
  }
  if (facts.slots == 0 || facts.slot_tokens == 0 || facts.build.empty()) {
    return Error{ErrorCode::Refused, "/props doesn't describe a llama-server with one model"};
  }
  return facts;
}

Result<Response> Server::apply_template(const Headers& credentials, const std::string& body) const {
  return fetch(address_, {"POST", "/apply-template", credentials, body}, kCallTime);
}

Result<Response> Server::tokenize(const Headers& credentials, const Json& content) const {
  const Json body = {{"content", content}, {"add_special", true}};
  return fetch(address_, {"POST", "/tokenize", credentials, body.dump()}, kCallTime);
}

Result<uint64_t> Server::prefill(uint32_t slot, std::span<const uint32_t> tokens, int watched_fd) const {
  const Json body = {{"prompt", Tokens(tokens.begin(), tokens.end())},
                     {"id_slot", slot},
                     {"n_predict", 0},
                     {"cache_prompt", true},
                     {"n_cache_reuse", 0},
                     {"response_fields", Json::array({"timings"})}};
  SC_ASSIGN(const Json answer, call("POST", "/completion", body.dump(), kPrefillTime, watched_fd));
  return count_of(member(member(answer, "timings"), "cache_n"));
}

Result<Json> Server::act(uint32_t slot, std::string_view action, const std::string& file) const {
  return call("POST", fmt::format("/slots/{}?action={}", slot, action), Json{{"filename", file}}.dump(),
              kCallTime);
}

Status Server::erase(uint32_t slot) const {
  SC_TRY(act(slot, "erase", ""));
  return {};
}

Status Server::fill_slots(const Tokens& prompt) const {
  SC_ASSIGN(const Json props, call("GET", "/props", "", kCallTime));
  const uint64_t slots = count_of(member(props, "total_slots"));
  if (slots == 0 || slots > kMaxSlots) {
    return Error{ErrorCode::Refused, "/props doesn't give the number of slots"};
  }
  for (uint64_t slot = 0; slot < slots; ++slot) {
    const Json body = {{"prompt", prompt}, {"id_slot", slot}, {"n_predict", 0}, {"cache_prompt", false}};
    SC_TRY(call("POST", "/completion", body.dump(), kCallTime));
  }
  return {};
}

Status Server::overwrite_slots() const {
  return fill_slots({0});
}

// Only a request that names no slot moves prompts into that cache or out of it.
Result<bool> Server::has_ram_cache() const {
  const auto reused_by = [&](const Tokens& prompt, bool may_reuse) -> Result<uint64_t> {
    const Json body = {{"prompt", prompt}, {"n_predict", 0}, {"cache_prompt", may_reuse}};
    SC_ASSIGN(const Json answer, call("POST", "/completion", body.dump(), kCallTime));
    return count_of(member(member(answer, "timings"), "cache_n"));
  };
  // New each time, since fixed state can't be reused from an earlier probe's longer prompt.
  Tokens probe(kRamProbeTokens);
  std::random_device random;
  std::ranges::generate(probe, [&] { return std::uniform_int_distribution<uint32_t>(2, 127)(random); });
  SC_TRY(fill_slots(probe));
  SC_TRY(reused_by({1}, false));
  SC_TRY(overwrite_slots());
  probe.push_back(1);
  SC_ASSIGN(const uint64_t reused, reused_by(probe, true));
  return reused > 0;
}

Status Server::restore(uint32_t slot, const SlotFile& file, uint64_t tokens) const {
  SC_ASSIGN(const Json answer, act(slot, "restore", file.name()));
  if (const uint64_t restored = count_of(member(answer, "n_restored")); restored != tokens) {
    return util::fail(ErrorCode::Refused, "the server restored {} tokens of {}", restored, tokens);
  }
  return {};
}

Result<std::span<const std::byte>> Server::save(uint32_t slot, SlotFile& file) const {
  SC_ASSIGN(const Json answer, act(slot, "save", file.name()));
  // A save that fails still reports success.
  const uint64_t written = count_of(member(answer, "n_written"));
  if (written == 0) {
    return Error{ErrorCode::Refused, "the server couldn't write to its slot directory"};
  }
  SC_ASSIGN(const auto content, file.open());
  if (content.size() != written) {
    return util::fail(ErrorCode::Refused, "the slot file has {} bytes of {}", content.size(), written);
  }
  return content;
}

}  // namespace statecache::proxy
