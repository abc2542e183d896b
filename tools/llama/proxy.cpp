#include "llama/proxy.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "model/limits.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::proxy {
namespace {

using namespace std::chrono_literals;

constexpr int kAttempts = 3;
constexpr int64_t kMaxJsonDepth = 256;
constexpr auto kLoraScalesTime = 600s;

enum class Kind : uint8_t {
  Chat,
  Completion,
  LoraScales,
  UsesNoSlot,
  UsesAnySlot,  // as far as we know
};

std::string_view path_of(const Request& request) {
  return std::string_view(request.target).substr(0, request.target.find('?'));
}

// The server decodes escapes, so a path that has one may be this endpoint too.
bool may_drop_cache_prompt(const Request& request) {
  const std::string_view path = path_of(request);
  return path.starts_with("/v1/messages") || path.find('%') != std::string_view::npos;
}

// To the text of an object that has members. The last of equal keys wins, and the client's own bytes stay as
// they are. The JSON parser, ours and the server's, ignores what follows a NUL.
void append_members(std::string& object, std::string_view members) {
  object.insert(object.rfind('}', object.find('\0')), members);
}

Kind kind_of(const Request& request) {
  const std::string_view path = path_of(request);
  const auto is = [&](std::initializer_list<std::string_view> paths) {
    return std::ranges::count(paths, path) > 0;
  };
  if (request.method != "POST" ||
      is({"/tokenize", "/detokenize", "/apply-template", "/v1/messages/count_tokens"})) {
    return Kind::UsesNoSlot;
  }
  if (path == "/lora-adapters") {
    return Kind::LoraScales;
  }
  if (is({"/v1/chat/completions", "/chat/completions"})) {
    return Kind::Chat;
  }
  return is({"/completion", "/completions", "/v1/completions"}) ? Kind::Completion : Kind::UsesAnySlot;
}

// Parsing takes memory for each level, and the server recurses.
bool is_too_deep(std::string_view json) {
  int64_t depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < json.size() && depth <= kMaxJsonDepth; ++at) {
    const char next = json[at];
    if (in_string) {
      at += next == '\\' ? 1 : 0;
      in_string = next != '"';
    } else {
      in_string = next == '"';
      depth += next == '[' || next == '{' ? 1 : next == ']' || next == '}' ? -1 : 0;
    }
  }
  return depth > kMaxJsonDepth;
}

bool has_media(const Json& messages) {
  const auto is_media = [](const Json& part) { return member(part, "type") != "text"; };
  return std::any_of(messages.begin(), messages.end(), [&](const Json& message) {
    const Json& content = member(message, "content");
    return content.is_array() && std::any_of(content.begin(), content.end(), is_media);
  });
}

// A list that has a token is one prompt. Any other list is one prompt for each entry.
const Json* sole_prompt(const Json& prompt) {
  const auto is_piece = [](const Json& piece) { return piece.is_string() || piece.is_number_unsigned(); };
  const auto is_whole = [&](const Json& value) {
    return value.is_string() || (value.is_array() && std::all_of(value.begin(), value.end(), is_piece) &&
                                 std::any_of(value.begin(), value.end(), std::mem_fn(&Json::is_number)));
  };
  const Json& only = !is_whole(prompt) && prompt.is_array() && prompt.size() == 1 ? prompt.front() : prompt;
  return is_whole(only) ? &only : nullptr;
}

// Why the request can't be keyed; empty if it can.
std::string_view obstacle(const Json& body, bool is_chat) {
  const auto differs = [&](const char* name, const Json& usual) {
    return !member(body, name).is_null() && member(body, name) != usual;
  };
  const Json& salt = member(body, "cache_salt");
  const std::pair<bool, std::string_view> checks[] = {
      {!body.is_object(), "malformed"},
      {body.contains("lora"), "lora"},
      {differs("n", 1) || differs("n_cmpl", 1), "several completions"},
      {differs("id_slot", -1), "id_slot"},
      {differs("cache_prompt", true), "cache_prompt"},
      {differs("n_cache_reuse", 0), "n_cache_reuse"},
      {!salt.is_null() &&
           (!salt.is_string() || salt.get_ref<const std::string&>().size() > model::kMaxSaltBytes),
       "cache_salt"},
      {is_chat && has_media(member(body, "messages")), "media"},
      {!is_chat && sole_prompt(member(body, "prompt")) == nullptr, "media or several prompts"},
  };
  const auto* found = std::ranges::find(checks, true, &std::pair<bool, std::string_view>::first);
  return found == std::end(checks) ? "" : found->second;
}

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

Status empty_slots(const Pool::Claim& claim, const Headers& credentials) {
  if (!claim.cache) {
    return claim.server.with_credentials(credentials).overwrite_slots();
  }
  for (uint32_t slot = 0; slot < claim.cache->facts.slots; ++slot) {
    SC_TRY(claim.server.erase(slot));
  }
  return {};
}

// Empties the slots. False if a request could still reach salted state, in an upstream's RAM cache.
// Does nothing for a client without a key, whose request the server will refuse.
Result<bool> isolate(const Pool::Claim& claim, const Headers& credentials, bool has_salted_state) {
  SC_ASSIGN(const Response allowed, claim.server.tokenize(credentials, ""));
  if (allowed.status == 401) {
    return true;
  }
  if (has_salted_state && claim.server.is_upstream()) {
    SC_ASSIGN(const bool has_ram_cache, claim.server.with_credentials(credentials).has_ram_cache());
    if (has_ram_cache) {
      return false;
    }
  }
  SC_TRY(empty_slots(claim, credentials));
  return true;
}

// Finds `timings.predicted_n` in a response that goes by in pieces. Within a string, its quotes are escaped.
class GeneratedCount {
 public:
  void observe(std::string_view piece) {
    constexpr std::string_view kKey = R"("predicted_n":)";
    tail_ += piece;
    if (const size_t at = tail_.rfind(kKey); at != std::string::npos) {
      uint64_t count = 0;
      if (std::from_chars(tail_.data() + at + kKey.size(), tail_.data() + tail_.size(), count).ec ==
          std::errc()) {
        count_ = count;
      }
    }
    tail_.erase(0, tail_.size() - std::min<size_t>(tail_.size(), 64));
  }
  std::optional<uint64_t> count() const { return count_; }

 private:
  std::string tail_;
  std::optional<uint64_t> count_;
};

}  // namespace

void Proxy::handle(Caller& caller, const Request& request) {
  if (request.method == "GET" &&
      (request.target == "/statecache" || request.target == "/statecache?wait=1")) {
    if (request.target.ends_with("1")) {
      settle(60s);
    }
    caller.reply({200, status()});
    return;
  }
  // Other bodies, such as forms with audio, fail to parse at their first byte.
  const size_t start = request.body.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  if (start != std::string::npos && request.body.find_first_of("[{", start) == start &&
      is_too_deep(request.body)) {
    caller.reply_error(400, fmt::format("the body nests deeper than {} levels", kMaxJsonDepth));
    return;
  }
  for (int attempts = 0; attempts < kAttempts && pool_.any_ready(); ++attempts) {
    if (attempt(caller, request) || caller.has_left()) {
      return;
    }
  }
  caller.reply_error(503, "no replica is ready");
}

bool Proxy::attempt(Caller& caller, const Request& request) {
  const std::optional<size_t> replica = pool_.any_ready();
  if (!replica) {
    return false;
  }
  switch (const Kind kind = kind_of(request)) {
    case Kind::UsesNoSlot:
      return relay(caller, request, *replica, {}).status != 0;
    case Kind::LoraScales:
      return set_lora_scales(caller, request);
    case Kind::UsesAnySlot:
      return bypass(caller, request, "endpoint");
    default:
      return generate(caller, request, *replica, kind == Kind::Chat);
  }
}

// One replica judges the request, and the supervisors pass it on to all.
bool Proxy::set_lora_scales(Caller& caller, const Request& request) {
  const auto is_patient = [&] { return !caller.has_left(); };
  auto claim = pool_.claim(nullptr, is_patient);
  if (!claim) {
    return false;
  }
  const Request scales{request.method, request.target, credentials_of(request), request.body};
  const Result<Response> answer = fetch(claim->server.address(), scales, kLoraScalesTime);
  if (!answer) {
    note_fault(claim->replica, answer.error());
    return false;
  }
  claim->used_slots = false;
  if (answer->status == 200) {
    pool_.set_lora_scales(scales);
    // Once one replica is back, no request goes to one that isn't.
    claim.reset();
    claim = pool_.claim(nullptr, is_patient);
  }
  claim.reset();
  caller.reply(*answer);
  return true;
}

void Proxy::note_fault(size_t replica, const Error& error) {
  if (error.code != ErrorCode::Refused) {
    pool_.withdraw(replica, true);  // its supervisor decides whether it is dead
  }
}

Relayed Proxy::relay(Caller& caller, const Request& request, size_t replica, Headers added,
                     const std::function<void(std::string_view)>& observe) {
  added.emplace_back("X-Statecache-Replica", std::to_string(replica));
  Relayed relayed = caller.relay(pool_.server(replica).address(), request, added, observe);
  if (relayed.server_fault) {
    note_fault(replica, *relayed.server_fault);
  }
  return relayed;
}

bool Proxy::bypass(Caller& caller, const Request& request, std::string_view reason) {
  if (!member(Json::parse(request.body, nullptr, false), "cache_salt").is_null()) {
    has_seen_salt_ = true;
  }
  // Its slots have to be emptied for it, and to stay so until it has one.
  const auto needs_replica = [&](bool aborts_on_repeat) {
    return may_drop_cache_prompt(request) && (has_seen_salt_ || aborts_on_repeat);
  };
  const auto claim = pool_.claim(
      nullptr, [&] { return !caller.has_left(); }, needs_replica);
  return claim != nullptr && bypass_in_any_slot(caller, request, reason, *claim);
}

bool Proxy::bypass_in_any_slot(Caller& caller, const Request& request, std::string_view reason,
                               Pool::Claim& claim) {
  // The server knows nothing of salts. And without context checkpoints, a prompt that equals a slot's
  // tokens aborts one with fixed state.
  if (!has_seen_salt_ && !claim.aborts_on_repeat) {
    return bypass(caller, request, reason, claim);
  }
  if (claim.is_alone) {
    const Result<bool> is_isolated = isolate(claim, credentials_of(request), has_seen_salt_);
    if (!is_isolated) {
      note_fault(claim.replica, is_isolated.error());
      return false;
    }
    if (!*is_isolated) {
      caller.reply_error(501, "this endpoint can't keep salts apart unless the upstream has --cache-ram 0");
      return true;
    }
  }
  const Json body = Json::parse(request.body, nullptr, false);
  Request afresh = request;
  if (body.is_object() && !body.empty()) {
    append_members(afresh.body, R"(,"cache_prompt":false)");
  }
  return bypass(caller, afresh, reason, claim);
}

bool Proxy::bypass(Caller& caller, const Request& request, std::string_view reason, Pool::Claim& claim) {
  const Headers added = {{"X-Statecache-Restored", "0"}, {"X-Statecache-Bypass", std::string(reason)}};
  const unsigned status = relay(caller, request, claim.replica, added).status;
  claim.used_slots = status != 401 && status != 404;
  claim.content = {};
  return status != 0;
}

bool Proxy::generate(Caller& caller, const Request& request, size_t tokenizer, bool is_chat) {
  const Json body = Json::parse(request.body, nullptr, false);
  if (const std::string_view reason = obstacle(body, is_chat); !reason.empty()) {
    return bypass(caller, request, reason);
  }
  const Server& server = pool_.server(tokenizer);
  const Headers credentials = credentials_of(request);
  Result<Response> answer = is_chat ? server.apply_template(credentials, request.body) : Response{};
  const auto field = [&](const char* name) {
    Json parsed = Json::parse(answer->body, nullptr, false);
    return parsed.contains(name) ? std::move(parsed[name]) : Json();
  };
  if (answer && answer->status == 200) {
    answer = server.tokenize(credentials, is_chat ? field("prompt") : *sole_prompt(body["prompt"]));
  }
  if (!answer) {
    note_fault(tokenizer, answer.error());
    return false;
  }
  std::optional<Tokens> tokens = tokens_of(field("tokens"));
  if (answer->status == 401) {
    return relay(caller, request, tokenizer, {}).status != 0;  // to be refused in the server's own words
  }
  if (!tokens || tokens->empty()) {
    return bypass(caller, request, "malformed");
  }

  Prompt prompt(*std::move(tokens));
  prompt.salt = member(body, "cache_salt").is_string() ? body["cache_salt"].get<std::string>() : "";
  if (!prompt.salt.empty()) {
    has_seen_salt_ = true;
  }
  const auto claim = pool_.claim(&prompt, [&] { return !caller.has_left(); });
  if (!claim) {
    return false;
  }
  if (!claim->slot) {
    return bypass_in_any_slot(caller, request, "uncached replica", *claim);
  }
  return generate_in_slot(caller, request, prompt, *claim);
}

bool Proxy::generate_in_slot(Caller& caller, Request request, const Prompt& prompt, Pool::Claim& claim) {
  append_members(request.body,
                 fmt::format(R"(,"id_slot":{},"cache_prompt":true,"n_cache_reuse":0)", *claim.slot));
  if (prompt.length() >= claim.cache->facts.slot_tokens) {
    return bypass(caller, request, "too long", claim);
  }
  if (!claim.cache->check_unchanged(claim.server)) {
    pool_.withdraw(claim.replica, true);
    return false;
  }

  const Result<Prepared> prepared = cache_.prepare(claim, prompt, caller.fd());
  if (!prepared) {
    claim.content = {};
    // This also waits for a prefill whose client has left.
    if (const Status erased = claim.server.erase(*claim.slot); !erased) {
      pool_.withdraw(claim.replica, true);
      return false;
    }
    return caller.has_left() || bypass(caller, request, "server error", claim);
  }
  GeneratedCount generated;
  const Relayed relayed = relay(caller, request, claim.replica,
                                {{"X-Statecache-Restored", std::to_string(prepared->restored_tokens)}},
                                [&](std::string_view piece) { generated.observe(piece); });
  if (!relayed.server_fault && relayed.status < 400) {
    cache_.finish(claim, prompt, *prepared, relayed.is_whole ? generated.count() : std::nullopt);
  }
  return relayed.status != 0;
}

void Proxy::settle(std::chrono::seconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  const auto left = [&] {
    return std::chrono::duration_cast<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
  };
  for (size_t replica = 0; replica < pool_.size(); ++replica) {
    pool_.wait_until_unused(replica, left());
  }
  cache_.queue().drain(left());
}

std::string Proxy::status() {
  Json answer = cache_.counts();
  for (const ReplicaStatus& replica : pool_.status()) {
    answer["replicas"].push_back(
        {{"ready", replica.is_ready},
         {"cached", replica.cache != nullptr},
         {"manifest", replica.cache ? Json(to_hex(replica.cache->translator.manifest().id())) : Json()},
         {"busy_slots", replica.busy_slots}});
  }
  return answer.dump();
}

}  // namespace statecache::proxy
