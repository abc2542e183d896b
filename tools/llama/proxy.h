// Decides what each request gets: a slot with its prefix, or a way straight through. Thread-safe.
#pragma once

#include <atomic>

#include "llama/slot_cache.h"

namespace statecache::proxy {

class Proxy {
 public:
  Proxy(Pool& pool, SlotCache& cache) : pool_(pool), cache_(cache) {}

  void handle(Caller& caller, const Request& request);

  // Waits until no slot is in use and no put is queued, or the time is up.
  void settle(std::chrono::seconds timeout);

 private:
  // Each gives false if the client was sent nothing, so that another replica may be tried.
  bool attempt(Caller& caller, const Request& request);
  bool set_lora_scales(Caller& caller, const Request& request);
  bool generate(Caller& caller, const Request& request, size_t tokenizer, bool is_chat);
  bool generate_in_slot(Caller& caller, Request request, const Prompt& prompt, Pool::Claim& claim);
  bool bypass(Caller& caller, const Request& request, std::string_view reason);
  bool bypass(Caller& caller, const Request& request, std::string_view reason, Pool::Claim& claim);
  bool bypass_in_any_slot(Caller& caller, const Request& request, std::string_view reason,
                          Pool::Claim& claim);
  Relayed relay(
      Caller& caller, const Request& request, size_t replica, Headers added,
      const std::function<void(std::string_view)>& observe = [](std::string_view) {});

  void note_fault(size_t replica, const Error& error);
  std::string status();

  Pool& pool_;
  SlotCache& cache_;
  std::atomic<bool> has_seen_salt_ = false;  // so any slot may hold salted state
};

}  // namespace statecache::proxy
