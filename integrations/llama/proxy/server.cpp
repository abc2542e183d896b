#include "llama/proxy/server.h"

#include <algorithm>
#include <random>

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::proxy {
namespace {

constexpr std::chrono::seconds kWorkTime{3600};  // a prefill, or what a slot is still working on
constexpr uint64_t kMaxSlots = 4096;
constexpr size_t kRamProbeTokens = 8;

uint64_t reused_by(const Json& completion) {
  return count_of(member(member(completion, "timings"), "cache_n"));
}

}  // namespace

Headers credentials_of(const Request& request) {
  Headers headers = {{"Content-Type", "application/json"}};
  for (const auto& header : request.headers) {
    if (const std::string name = util::to_lower(header.first);
        name == "authorization" || name == "x-api-key") {
      headers.push_back(header);
    }
  }
  return headers;
}

Server::Server(Address address, SlotDirectory slot_directory, const std::string& api_key)
    : address_(std::move(address)),
      slot_directory_(std::move(slot_directory)),
      headers_{{"Content-Type", "application/json"}} {
  if (!api_key.empty()) {
    headers_.emplace_back("Authorization", "Bearer " + api_key);
  }
}

Result<Json> Server::call(Request request, std::chrono::seconds timeout, int watched_fd) const {
  request.headers = headers_;
  SC_ASSIGN(const Response response, fetch(address_, request, timeout, watched_fd));
  Json answer = parse_json(response.body);
  if (response.status == 401) {
    return Error{ErrorCode::Refused, "it wants an API key: give the proxy one in LLAMA_API_KEY"};
  }
  if (response.status != 200 || answer.is_null()) {
    return util::fail(ErrorCode::Refused, "{} gave status {}: {}", request.target, response.status,
                      util::printable(text_of(member(member(answer, "error"), "message")).substr(0, 300)));
  }
  return answer;
}

Result<Json> Server::post(const std::string& target, const Json& body, int watched_fd) const {
  return call({.method = "POST", .target = target, .body = to_text(body)}, kWorkTime, watched_fd);
}

Result<Json> Server::get(const std::string& target, std::chrono::seconds timeout) const {
  return call({.target = target}, timeout, -1);
}

Server Server::with_credentials_of(const Request& request) const {
  Server server = *this;
  server.headers_ = credentials_of(request);
  return server;
}

Result<ServerFacts> Server::facts() const {
  SC_ASSIGN(const Json props, get("/props"));
  ServerFacts facts{text_of(member(props, "model_path")), text_of(member(props, "build_info")),
                    text_of(member(props, "media_marker")),
                    static_cast<uint32_t>(std::min(count_of(member(props, "total_slots")), kMaxSlots)),
                    count_of(member(member(props, "default_generation_settings"), "n_ctx"))};
  if (facts.slots == 0 || facts.slot_tokens == 0 || facts.build.empty()) {
    return Error{ErrorCode::Refused, "/props doesn't describe a llama-server with one model"};
  }
  return facts;
}

Result<std::vector<Lora>> Server::loras() const {
  SC_ASSIGN(const Json listed, get("/lora-adapters"));
  std::vector<Lora> loras;
  for (const Json& lora : listed) {
    if (!member(lora, "scale").is_number() || lora.contains("alora_invocation_tokens")) {
      return Error{ErrorCode::Refused, "it has a LoRA that starts in the middle of a prompt"};
    }
    loras.push_back({text_of(member(lora, "path")), lora["scale"].get<float>()});
  }
  return loras;
}

Result<Tokens> Server::tokenize(const Json& content, Special special) const {
  SC_ASSIGN(const Json answer, post("/tokenize", {{"content", content},
                                                  {"add_special", special == Special::ParsedAndAdded},
                                                  {"parse_special", special != Special::None}}));
  std::optional<Tokens> tokens = tokens_of(member(answer, "tokens"));
  if (!tokens) {
    return Error{ErrorCode::Refused, "/tokenize gave no tokens"};
  }
  return *std::move(tokens);
}

Result<Tokens> Server::tokenize_chat(const Json& chat_request) const {
  SC_ASSIGN(const Json answer, post("/apply-template", chat_request));
  return tokenize(member(answer, "prompt"), Special::ParsedAndAdded);
}

Result<Prefilled> Server::prefill(uint32_t slot, std::span<const uint32_t> tokens, const Json& fields,
                                  int watched_fd) const {
  Json body = {{"id_slot", slot},
               {"n_predict", 0},
               {"cache_prompt", true},
               {"n_cache_reuse", 0},
               {"response_fields", Json::array({"timings"})}};
  body.update(fields);
  body["prompt"] = Tokens(tokens.begin(), tokens.end());
  SC_ASSIGN(const Json answer, post("/completion", body, watched_fd));
  return Prefilled{tokens.size(), reused_by(answer)};
}

Result<Prefilled> Server::prefill_chat(uint32_t slot, Json chat_request, int watched_fd) const {
  chat_request.update({{"id_slot", slot},
                       {"add_generation_prompt", false},
                       {"n_predict", 0},
                       {"stream", false},
                       {"cache_prompt", true},
                       {"n_cache_reuse", 0}});
  SC_ASSIGN(const Json answer, post("/v1/chat/completions", chat_request, watched_fd));
  return Prefilled{count_of(member(member(answer, "usage"), "prompt_tokens")), reused_by(answer)};
}

bool Server::is_working(uint32_t slot) const {
  const Result<Json> slots = get("/slots");
  return slots && slot < items_of(*slots).size() && member((*slots)[slot], "is_processing") == true;
}

Status Server::fill_slots(const Tokens& prompt) const {
  SC_ASSIGN(const ServerFacts told, facts());
  for (uint32_t slot = 0; slot < told.slots; ++slot) {
    SC_TRY(prefill(slot, prompt, {{"cache_prompt", false}}));
  }
  return {};
}

Status Server::overwrite_slots() const {
  return fill_slots({0});
}

// On older builds, only a request that names no slot moves prompts into that cache or out of it.
Result<bool> Server::has_ram_cache() const {
  const auto ask = [&](const Tokens& prompt, bool may_reuse) {
    return post("/completion", {{"prompt", prompt}, {"n_predict", 0}, {"cache_prompt", may_reuse}});
  };
  SC_ASSIGN(const ServerFacts told, facts());
  Tokens probe;
  // Without checkpoints, a server may reuse nothing of a prompt that is shorter than its window.
  for (uint64_t length = kRamProbeTokens, reused = 0; reused == 0 && length + 2 < told.slot_tokens;
       length *= 2) {
    // New each time, since fixed state can't be reused from an earlier probe's longer prompt.
    probe.resize(length + 1);
    std::random_device random;
    std::ranges::generate(probe, [&] { return std::uniform_int_distribution<uint32_t>(2, 127)(random); });
    SC_TRY(prefill(0, std::span(probe).first(length)));
    SC_ASSIGN(const Prefilled longer, prefill(0, probe));
    reused = longer.reused_tokens;
  }
  SC_TRY(fill_slots(probe));
  SC_TRY(ask({1}, false));
  SC_TRY(overwrite_slots());
  probe.push_back(1);
  SC_ASSIGN(const Json answer, ask(probe, true));
  return reused_by(answer) > 0;
}

Result<Json::array_t> Server::latest_tasks() const {
  SC_ASSIGN(const Json slots, get("/slots"));
  Json::array_t tasks;
  for (const Json& slot : items_of(slots)) {
    tasks.push_back(member(slot, "id_task"));
  }
  return tasks;
}

Result<Json> Server::act(uint32_t slot, std::string_view action, const std::string& file) const {
  return post(fmt::format("/slots/{}?action={}", slot, action), {{"filename", file}});
}

Status Server::erase(uint32_t slot) const {
  SC_TRY(act(slot, "erase", ""));
  return {};
}

Status Server::restore(uint32_t slot, const SlotFile& file) const {
  SC_ASSIGN(const Json answer, act(slot, "restore", file.name()));
  if (const uint64_t read = count_of(member(answer, "n_read")); read != file.content().size()) {
    return util::fail(ErrorCode::Refused, "the server read {} bytes of {}", read, file.content().size());
  }
  return {};
}

Result<std::shared_ptr<const SlotFile>> Server::save(uint32_t slot) const {
  SC_ASSIGN(const std::shared_ptr<SlotFile> file, SlotFile::reserve(slot_directory_));
  SC_ASSIGN(const Json answer, act(slot, "save", file->name()));
  // On older builds, a save that fails still reports success.
  const uint64_t written = count_of(member(answer, "n_written"));
  if (written == 0) {
    return Error{ErrorCode::Refused, "the server couldn't write to its slot directory"};
  }
  SC_TRY(file->open(written));
  return count_of(member(answer, "n_saved")) == 0 ? nullptr : file;
}

}  // namespace statecache::proxy
