#include "llama/proxy/job.h"

#include <algorithm>

#include "llama/proxy/chat_requests.h"
#include "llama/proxy/messages_reply.h"
#include "manifest/limits.h"
#include "util/fail.h"
#include "util/sha256.h"
#include "util/text.h"

namespace statecache::proxy {
namespace {

constexpr double kMaxCompletions = 4096;
constexpr size_t kMaxUserSaltBytes = 16 << 10;  // no command could name a longer one

std::string digest_of(const Json& value) {
  return to_hex(util::Sha256().field(to_text(value)).finish());
}

// A salt that the daemon wouldn't take must keep its state apart all the same. No string's starts like it.
std::string salt_of(const Json& salt) {
  const bool is_plain = salt.is_null() || (salt.is_string() && text_of(salt).size() <= model::kMaxSaltBytes);
  return is_plain ? text_of(salt) : "\xfe" + digest_of(salt);
}

std::string user_salt_of(const Json& salt) {
  const std::string text = salt.is_null() || salt.is_string() ? text_of(salt) : to_text(salt);
  return text.size() <= kMaxUserSaltBytes ? text : "";
}

bool is_media(const Json& part) {
  const std::string type = text_of(member(part, "type"));
  return type != "text" && type != "refusal" && type != "tool_reference";
}

bool has_media(const Json& message) {
  return std::ranges::any_of(items_of(member(message, "content")), is_media);
}

// The text that is left finds the conversation's slot.
Json with_digests_for_media(Json chat) {
  for (Json& message : chat["messages"]) {
    if (has_media(message)) {
      for (Json& part : message["content"]) {
        part = is_media(part) ? Json{{"type", "text"}, {"text", digest_of(part)}} : part;
      }
    }
  }
  return chat;
}

// A list that has a token is one prompt. Any other list is one prompt for each entry.
bool is_list_of_prompts(const Json& prompt) {
  return prompt.is_array() && std::ranges::none_of(items_of(prompt), &Json::is_number);
}

}  // namespace

Job::Job(Api api, const Request& request, bool takes_message_fields)
    : api_(api), request_(request), body_(parse_json(request.body)) {
  take_terms();
  if (api_ != Api::Unknown && !body_.is_object()) {
    is_malformed_ = true;
    api_ = Api::Unknown;
  } else if (api_ == Api::Messages) {
    converted_ = chat_of_messages(body_, !takes_message_fields);
  } else if (api_ == Api::Responses) {
    converted_ = chat_of_responses(body_);
  }
  query_.prompt.salt = salt_of(member(fields(), "cache_salt"));
  if (terms_) {
    terms_->user_salt = user_salt_of(member(fields(), "cache_salt"));
  }
  query_.lora = member(fields(), "lora");
  query_.is_guess =
      api_ == Api::Messages ? takes_message_fields : api_ != Api::Completion && api_ != Api::Chat;
  bypass_ = api_ == Api::Unknown ? Bypass::Endpoint
            : prompts() > 1      ? Bypass::SeveralPrompts
                                 : Bypass::UnknownPrompt;
}

// As with llama.cpp's own options, those in extra_params come first.
void Job::take_terms() {
  for (Json* holder : {body_.contains("extra_params") ? &body_["extra_params"] : nullptr, &body_}) {
    if (holder != nullptr && holder->contains("statecache")) {
      if (!std::exchange(had_own_options_, true)) {
        terms_ = StoreTerms::parse((*holder)["statecache"]);
      }
      holder->erase("statecache");
    }
  }
}

Result<Tokens> Job::tokenize(const Server& server, const Examined& cache) {
  if (is_chat()) {
    if (std::ranges::none_of(items_of(member(fields(), "messages")), has_media)) {
      return server.tokenize_chat(fields());
    }
    bypass_ = Bypass::Media;
    return server.tokenize_chat(with_digests_for_media(fields()));
  }
  if (api_ == Api::Infill) {
    return cache.infill ? cache.infill->prompt_of(server, body_) : Tokens();
  }
  const Json& given = member(body_, "prompt");
  const Json& prompt = is_list_of_prompts(given) && !given.empty() ? given.front() : given;
  if (prompt.contains("multimodal_data")) {
    bypass_ = Bypass::Media;
  }
  return server.tokenize(prompt.is_object() ? member(prompt, "prompt_string") : prompt,
                         Special::ParsedAndAdded);
}

Status Job::find_prompt(const Server& server, const Examined& cache) {
  if (bypass_ != Bypass::UnknownPrompt) {
    return {};
  }
  Result<Tokens> tokens = tokenize(server, cache);
  if (!tokens && tokens.error().code != ErrorCode::Refused) {
    return tokens.error();
  }
  if (tokens && tokens->size() < cache.facts.slot_tokens) {
    query_.prompt.tokens.front() = *std::move(tokens);
  }
  query_.is_guess |= bypass_ == Bypass::Media;
  if (!query_.tokens().empty() && bypass_ != Bypass::Media) {
    bypass_ = reuses(cache) ? std::nullopt : std::optional(Bypass::CachePrompt);
  }
  return {};
}

bool Job::opens_reply() const {
  const Json::array_t& messages = items_of(member(fields(), "messages"));
  return is_chat() && !messages.empty() && text_of(member(messages.back(), "role")) != "assistant";
}

bool Job::reuses(const Examined& cache) const {
  const Json& wish = member(fields(), "cache_prompt");
  return wish.is_null() ? cache.behaviour.reuses_by_default : wish == true;
}

bool Job::shifts_chunks(const Examined& cache) const {
  const Json& wish = member(fields(), "n_cache_reuse");
  return wish.is_null() ? cache.behaviour.shifts_chunks : wish != 0;
}

std::optional<uint32_t> Job::named_slot() const {
  const Json& slot = member(fields(), "id_slot");
  return slot.is_number_unsigned() ? std::optional(slot.get<uint32_t>()) : std::nullopt;
}

uint32_t Job::prompts() const {
  const Json& prompt = member(body_, "prompt");
  return api_ == Api::Completion && is_list_of_prompts(prompt) ? std::max<uint32_t>(prompt.size(), 1) : 1;
}

uint32_t Job::completions() const {
  const Json& count = member(fields(), fields().contains("n_cmpl") ? "n_cmpl" : "n");
  return count.is_number() ? static_cast<uint32_t>(std::clamp(count.get<double>(), 1.0, kMaxCompletions)) : 1;
}

Job::Outgoing Job::with(const Json& options, bool takes_message_fields) {
  Outgoing outgoing{{request_.method, request_.target, request_.headers}};
  // The proxy reads the reply.
  std::erase_if(outgoing.request.headers,
                [](const auto& header) { return util::to_lower(header.first) == "accept-encoding"; });
  if (!body_.is_object() || options.empty()) {
    outgoing.request.body = had_own_options_ ? to_text(body_) : request_.body;
    return outgoing;
  }
  Json* sent = &body_;
  if (api_ == Api::Messages && !takes_message_fields) {
    outgoing.is_chat_for_messages = true;
    outgoing.request.target = "/v1/chat/completions";
    MessagesReply::ask_for_details(converted_);
    sent = &converted_;
  } else if (api_ == Api::Messages || api_ == Api::Responses) {
    // Servers differ in which of the two places they read, so both must say what the proxy goes by.
    for (const char* name : {"lora", "cache_prompt", "n_cache_reuse", "n", "n_cmpl"}) {
      if (converted_.contains(name)) {
        body_[name] = converted_[name];
      }
    }
    Json& extra = body_["extra_params"];
    extra = extra.is_object() ? extra : Json::object();
    extra.update(options);
  }
  sent->update(options);
  outgoing.request.body = to_text(*sent);
  return outgoing;
}

}  // namespace statecache::proxy
