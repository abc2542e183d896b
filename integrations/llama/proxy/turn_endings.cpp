#include "llama/proxy/turn_endings.h"

#include "llama/proxy/slot_content.h"

namespace statecache::proxy {
namespace {

constexpr size_t kMaxKnown = 64;
constexpr size_t kMaxOptionBytes = 4096;

}  // namespace

uint64_t TurnEndings::dropped_tokens(const Server& server, const Json& chat_request) {
  Json sample = Json::object();
  for (const char* name : {"chat_template_kwargs", "reasoning_effort", "add_generation_prompt"}) {
    if (chat_request.contains(name)) {
      sample[name] = chat_request[name];
    }
  }
  const std::string options = to_text(sample).substr(0, kMaxOptionBytes);
  if (const std::lock_guard lock(mutex_); known_.contains(options)) {
    return known_[options];
  }
  const auto add_turn = [&](const char* role) {
    sample["messages"].push_back({{"role", role}, {"content", "a"}});
  };
  add_turn("user");
  const Result<Tokens> first = server.tokenize_chat(sample);
  add_turn("assistant");
  add_turn("user");
  const Result<Tokens> second = server.tokenize_chat(sample);
  if (!first || !second) {
    return 0;
  }
  const std::lock_guard lock(mutex_);
  if (known_.size() == kMaxKnown) {
    known_.clear();
  }
  return known_[options] = first->size() - common_prefix(*first, *second);
}

}  // namespace statecache::proxy
