#include "llama/proxy/proxy.h"

#include <algorithm>
#include <charconv>

#include "llama/proxy/metrics.h"
#include "llama/proxy/shared_slots.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache::proxy {
namespace {

constexpr int kAttempts = 3;
constexpr int64_t kMaxJsonDepth = 256;
constexpr std::chrono::seconds kSettleTime{60};
constexpr std::string_view kSlotsPath = "/slots/";

bool is_one_of(std::string_view path, std::initializer_list<std::string_view> paths) {
  return std::ranges::count(paths, path) > 0;
}

// Nothing for a request that takes no slot. A server that serves embeddings isn't cached, so those are among
// them.
std::optional<Api> api_of(const Request& request) {
  const std::string whole_path = path_of(request);
  const std::string_view path = std::string_view(whole_path).substr(whole_path.starts_with("/v1/") ? 3 : 0);
  if (request.method != "POST" || path.ends_with("/input_tokens") ||
      is_one_of(path,
                {"/tokenize", "/detokenize", "/apply-template", "/messages/count_tokens", "/props", "/tools",
                 "/cors-proxy", "/streams/lookup", "/embedding", "/embeddings", "/rerank", "/reranking"})) {
    return std::nullopt;
  }
  constexpr std::pair<std::string_view, Api> kApis[] = {
      {"/completion", Api::Completion}, {"/completions", Api::Completion}, {"/infill", Api::Infill},
      {"/chat/completions", Api::Chat}, {"/messages", Api::Messages},      {"/responses", Api::Responses}};
  const auto* known = std::ranges::find(kApis, path, &std::pair<std::string_view, Api>::first);
  return known == std::end(kApis) ? Api::Unknown : known->second;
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

// A server that could read such a body would run it without its salt.
bool is_compressed(const Request& request) {
  return std::ranges::any_of(request.headers, [](const auto& header) {
    return util::to_lower(header.first) == "content-encoding" && util::to_lower(header.second) != "identity";
  });
}

// Other bodies, such as forms with audio, fail to parse at their first byte.
bool is_too_deep_json(const std::string& body) {
  const size_t start = body.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  return start != std::string::npos && body.find_first_of("[{", start) == start && is_too_deep(body);
}

Pool::Patience while_waiting(const Caller& caller) {
  return [&caller] { return !caller.has_left(); };
}

}  // namespace

void Proxy::handle(Caller& caller, const Request& request) {
  if (answer_itself(caller, request)) {
    return;
  }
  for (int attempts = 0; attempts < kAttempts; ++attempts) {
    const std::optional<ReplicaStatus> replica = pool_.any_replica();
    if (!replica) {
      break;
    }
    if (attempt(caller, request, *replica) || caller.has_left()) {
      return;
    }
  }
  caller.reply_error(503, "no replica is ready; they may still be loading the model");
}

bool Proxy::answer_itself(Caller& caller, const Request& request) {
  const std::string page = request.method == "GET" || request.method == "HEAD" ? path_of(request) : "";
  if (page == "/statecache") {
    if (request.target.ends_with("?wait=1")) {
      settle(kSettleTime);
    }
    caller.reply({200, status_page(pool_, daemon_, counters_)});
  } else if (page == "/metrics") {
    const Response metrics = metrics_page(request, pool_, daemon_, counters_);
    caller.reply(metrics, metrics.status == 200 ? "text/plain; version=0.0.4" : "application/json");
  } else if (is_one_of(page, {"/health", "/v1/health"}) &&
             !pool_.any_replica().value_or(ReplicaStatus()).is_ready) {
    caller.reply_error(503, "no replica is ready; they may still be loading the model");
  } else if (is_compressed(request)) {
    caller.reply_error(415, "the proxy must read the body, so send it without a Content-Encoding");
  } else if (is_too_deep_json(request.body)) {
    caller.reply_error(400, fmt::format("the body nests deeper than {} levels", kMaxJsonDepth));
  } else {
    return false;
  }
  return true;
}

bool Proxy::attempt(Caller& caller, const Request& request, const ReplicaStatus& replica) {
  const std::optional<Api> api = api_of(request);
  const std::string path = path_of(request);
  if (const auto& cache = replica.admission.cache;
      path == "/slots" && cache && cache->behaviour.hides_slots) {
    caller.reply_error(501, "the server was started with --no-slots");
    return true;
  }
  if (!api) {
    return relay(caller, request, replica.number).status != 0;
  }
  if (path == "/v1/chat/completions/control") {
    return control(caller, request);
  }
  // A client without a key, or with a wrong path, gets no slot emptied, and is refused in the server's own
  // words.
  const bool is_unknown_path =
      api == Api::Unknown && path != "/lora-adapters" && !path.starts_with(kSlotsPath);
  const Request empty{"POST", is_unknown_path ? request.target : "/tokenize", credentials_of(request),
                      is_unknown_path ? "{" : "{}"};
  const Result<Response> trial = fetch(pool_.server(replica.number).address(), empty, kCallTime);
  if (!trial) {
    note_fault(replica.number, trial.error());
    return false;
  }
  if (trial->status == 401 || trial->status == 404) {
    return relay(caller, request, replica.number).status != 0;
  }
  if (path == "/lora-adapters") {
    return set_lora_scales(caller, request);
  }
  if (path.starts_with(kSlotsPath)) {
    return act_on_slot(caller, request, replica);
  }
  Job job(*api, request, replica.admission.takes_message_fields);
  if (!job.terms()) {
    caller.reply_error(400, job.terms().error().message);
    return true;
  }
  return job.is_malformed() ? relay(caller, request, replica.number).status != 0
                            : generate(caller, job, replica);
}

// One replica judges the request, and the supervisors pass it on to all.
bool Proxy::set_lora_scales(Caller& caller, const Request& request) {
  const Query none;
  Pool::Claims claims = pool_.claim({.query = &none, .free_slots = Need::kAllSlots}, while_waiting(caller));
  if (claims.empty()) {
    return false;
  }
  for (const auto& claim : claims) {
    if (claim->admission.cache) {
      saver_.save_for_daemon(*claim);
    }
  }
  const Request scales{request.method, request.target, credentials_of(request), request.body};
  const Result<Response> answer = fetch(claims.front()->server.address(), scales, kCallTime);
  if (!answer) {
    note_fault(claims.front()->replica, answer.error());
    return false;
  }
  if (answer->status == 200) {
    pool_.set_lora_scales(scales);
    // Once one replica is back, no request goes to one that isn't.
    claims.clear();
    claims = pool_.claim({.query = &none}, while_waiting(caller));
  }
  claims.clear();
  caller.reply(*answer);
  return true;
}

// It names a running completion, which only one replica knows.
bool Proxy::control(Caller& caller, const Request& request) {
  std::optional<Response> answer;
  for (size_t replica = 0; replica < pool_.size(); ++replica) {
    if (answer && (answer->status != 200 || member(parse_json(answer->body), "success") == true)) {
      break;
    }
    const Request plain{request.method, request.target, credentials_of(request), request.body};
    if (const Result<Response> own = fetch(pool_.server(replica).address(), plain, kCallTime, caller.fd())) {
      answer = *own;
    }
  }
  if (answer) {
    caller.reply(*answer);
  }
  return answer.has_value();
}

bool Proxy::act_on_slot(Caller& caller, const Request& request, const ReplicaStatus& replica) {
  if (!pool_.server(replica.number).is_upstream()) {
    caller.reply_error(501, "the proxy saves and restores the slots of the servers that it starts");
    return true;
  }
  const Query none;
  const Pool::Claims claims =
      pool_.claim({.query = &none, .free_slots = Need::kAllSlots}, while_waiting(caller));
  if (claims.empty()) {
    return false;
  }
  const unsigned status = relay(caller, request, claims.front()->replica).status;
  for (const auto& claim : claims) {
    // A client's file may hold salted state too.
    if (claim->admission.cache && !request.target.ends_with("?action=save")) {
      claim->set_content(has_seen_salt_ ? SlotContent::unusable() : SlotContent::unknown(""));
    }
  }
  return status != 0;
}

// The server knows nothing of salts, and may pick a slot that another request has just left. So once there
// are salts, a request whose slots can't be named waits for all of them.
Need Proxy::need_of(const Job& job) const {
  Need need{.query = &job.query(), .slot = job.named_slot()};
  if (job.api() == Api::Unknown) {
    need.free_slots = has_seen_salt_ ? Need::kAllSlots : 1;
  } else if (job.completions() > 1) {
    need.free_slots = job.completions();
  } else if (job.prompts() > 1 && !need.slot) {
    need.free_slots = 1;
  }
  return need;
}

bool Proxy::generate(Caller& caller, Job& job, const ReplicaStatus& tokenizer) {
  if (!job.query().prompt.salt.empty()) {
    has_seen_salt_ = true;
  }
  if (const auto& cache = tokenizer.admission.cache) {
    const Server server = pool_.server(tokenizer.number).with_credentials_of(job.request());
    if (const Status found = job.find_prompt(server, *cache); !found) {
      note_fault(tokenizer.number, found.error());
      return false;
    }
  }
  const Need need = need_of(job);
  Pool::Claims claims = pool_.claim(need, while_waiting(caller));
  if (claims.empty()) {
    return false;
  }
  const Pool::Claim& first = *claims.front();
  if (!first.admission.cache) {
    return run_uncached(caller, job, first);
  }
  const Examined& cache = *first.admission.cache;
  if (!cache.check_unchanged(first.server)) {
    pool_.withdraw(first.replica, true);
    return false;
  }
  // Prompts that find no free slot would later take those of other requests, unseen.
  const bool has_slots_for_all = claims.size() >= std::min(job.prompts(), cache.facts.slots);
  // To the server, a slot that another request is filling or saving is free too.
  const bool may_meet_unsafe_slot =
      claims.size() < cache.facts.slots && (!cache.loras.empty() || cache.behaviour.may_cut_windows);
  const bool can_spread = job.prompts() > 1 && job.completions() == 1 && !need.slot && has_slots_for_all &&
                          !has_seen_salt_ && job.query().lora.empty() && !may_meet_unsafe_slot;
  if (job.api() == Api::Unknown || can_spread) {
    return run_in_any_slots(caller, job, std::move(claims));
  }
  claims.resize(job.completions() > 1 ? claims.size() : 1);
  return run_in_slot(caller, job, std::move(claims));
}

bool Proxy::run_uncached(Caller& caller, Job& job, const Pool::Claim& claim) {
  // Its slots and its own RAM cache know nothing of salts.
  const Json options = has_seen_salt_ ? Json{{"cache_prompt", false}} : Json::object();
  return send(caller, job, claim.replica, options, note_outcome(Bypass::UncachedReplica, 0)).status != 0;
}

bool Proxy::run_in_any_slots(Caller& caller, Job& job, Pool::Claims claims) {
  const size_t replica = claims.front()->replica;
  const std::shared_ptr<const Examined> cache = claims.front()->admission.cache;
  std::optional<SharedSlots> slots(std::in_place, std::move(claims), job, job.prompts());
  if (const Status offered = slots->offer(saver_); !offered) {
    note_fault(replica, offered.error());
    return false;
  }
  const Json options =
      has_seen_salt_ && job.api() == Api::Unknown ? Json{{"cache_prompt", false}} : Json::object();
  const auto note_usage = [&](const Usage& usage, bool is_last) {
    if (!is_last) {
      return;
    }
    slots.reset();  // before the client has the reply's end, or its next prompts would find too few slots
    if (usage.prompt) {
      daemon_.send_outcome(
          replica, *cache,
          {.prompt_tokens = *usage.prompt, .engine_cached_tokens = usage.reused.value_or(0)});
    }
  };
  return send(caller, job, replica, options, note_outcome(job.bypass(), 0), {}, note_usage).status != 0;
}

// Any further claims are for the copies that several completions make of the slot.
bool Proxy::run_in_slot(Caller& caller, Job& job, Pool::Claims claims) {
  const std::unique_ptr<Pool::Claim> claim = std::move(claims.front());
  claims.erase(claims.begin());
  const Examined& cache = *claim->admission.cache;
  SlotRun run(*claim, job, pool_, saver_, daemon_, counters_);
  Status prepared = run.fill();
  if (prepared && claims.empty() && cache.translator.needs_checkpoints()) {
    const uint64_t dropped =
        job.opens_reply() ? turn_endings_.dropped_tokens(claim->server, job.fields()) : 0;
    prepared = run.make_checkpoints(dropped, caller.fd());
  }
  // This also waits for a prefill whose client has left. The server refuses a bad prompt in its own words.
  if (!prepared && !saver_.erase(*claim)) {
    pool_.withdraw(claim->replica, true);
    return false;
  }
  SharedSlots copies(std::move(claims), job, job.completions() - 1);
  if (caller.has_left() || !copies.offer(saver_)) {
    return false;
  }

  Json options = {{"id_slot", claim->slot}};
  if (claim->server.is_upstream() && !job.shifts_chunks(cache)) {
    options["n_cache_reuse"] = 0;  // its --cache-reuse can't be seen
  }
  if (job.prompts() > 1 && cache.behaviour.aborts_on_repeat) {
    options["cache_prompt"] = false;  // two of them may be equal
  }
  Usage usage;
  const auto note_usage = [&](const Usage& so_far, bool is_last) {
    run.note_reply_ends(usage = so_far);
    // Before the client has the reply's end, so that it finds its request counted.
    if (is_last && usage.prompt) {
      run.send_outcome(usage);
    }
  };
  run.start();
  const Relayed relayed =
      send(caller, job, claim->replica, options, note_outcome(job.bypass(), run.restored_tokens()),
           run.own_prefill(), note_usage);
  if (relayed.status == 200) {
    run.send_outcome(usage);
  }
  if (relayed.server_fault) {
    claim->set_content(SlotContent::unusable());
    return relayed.status != 0;
  }
  if (!relayed.is_whole) {
    usage = {.reused = usage.reused};
    run.wait_for_server();
  }
  run.finish(usage, relayed.status / 100 == 4);
  return relayed.status != 0;
}

Headers Proxy::note_outcome(std::optional<Bypass> bypass, uint64_t restored_tokens) {
  Headers headers = {{"X-Statecache-Restored", std::to_string(restored_tokens)}};
  if (bypass) {
    ++counters_.bypasses[static_cast<size_t>(*bypass)];
    headers.emplace_back("X-Statecache-Bypass", kBypassNames[static_cast<size_t>(*bypass)]);
  }
  return headers;
}

Relayed Proxy::send(Caller& caller, Job& job, size_t replica, const Json& options, const Headers& added,
                    const std::optional<OwnPrefill>& own_prefill,
                    const std::function<void(const Usage&, bool is_last)>& on_usage) {
  const Job::Outgoing outgoing = job.with(options, pool_.status(replica).admission.takes_message_fields);
  if (job.api() == Api::Unknown) {
    return relay(caller, outgoing.request, replica, added);
  }
  ReplyReader reader(own_prefill, outgoing.is_chat_for_messages);
  const auto pass = [&](std::string_view piece, bool is_last) {
    std::string passed = reader.pass(piece, is_last);
    if (on_usage) {
      on_usage(reader.usage(), is_last);
    }
    if (const Usage& usage = reader.usage(); is_last && usage.prompt && usage.reused) {
      counters_.reused_tokens += *usage.reused;
      counters_.computed_tokens += *usage.prompt - *usage.reused;
    }
    return passed;
  };
  return relay(caller, outgoing.request, replica, added, {pass, reader.changes_body()});
}

Relayed Proxy::relay(Caller& caller, const Request& request, size_t replica, Headers added,
                     const BodyFilter& filter) {
  added.emplace_back("X-Statecache-Replica", std::to_string(replica));
  Relayed relayed = caller.relay(pool_.server(replica).address(), request, added, filter);
  if (relayed.server_fault) {
    note_fault(replica, *relayed.server_fault);
  }
  return relayed;
}

void Proxy::note_fault(size_t replica, const Error& error) {
  if (error.code != ErrorCode::Refused) {
    pool_.withdraw(replica, true);  // its supervisor decides whether it is dead
  }
}

void Proxy::settle(std::chrono::seconds timeout) {
  const Clock::time_point deadline = Clock::now() + timeout;
  for (size_t replica = 0; replica < pool_.size(); ++replica) {
    // What is there now is saved first, in case a long reply uses up the time.
    saver_.save_all(replica);
    pool_.wait_until_unused(replica, deadline);
    saver_.save_all(replica);
    pool_.wait_until_unused(replica, deadline);
  }
  daemon_.drain(deadline);
}

}  // namespace statecache::proxy
