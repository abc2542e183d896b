// What a slot or a slot file holds, and what a request could reuse of it. Plain values.
#pragma once

#include <chrono>

#include "llama/proxy/examine.h"
#include "llama/proxy/store_terms.h"

namespace statecache::proxy {

using Clock = std::chrono::steady_clock;

// What a request's state depends on.
struct Query {
  Prompt prompt{Tokens()};  // without tokens if they aren't known
  Json lora;
  bool is_guess = false;  // the server makes the prompt by its own rules, which may have changed

  const Tokens& tokens() const { return prompt.tokens.front(); }
};

// The server compares a slot's tokens with a prompt itself, and trusts all else. So this may count on more
// than the slot holds, but must never hide a salt, scales or rows that aren't what their tokens say.
struct SlotContent {
  // What a request with that salt has left there, whose prompt the proxy didn't know.
  static SlotContent unknown(std::string salt);
  // What a call that failed may have left. It is erased before any use.
  static SlotContent unusable() { return unknown("\xff"); }

  Tokens tokens;  // the start of what it holds: a reply's tokens are known only after a save
  uint64_t length = 0;
  uint64_t prompt_tokens = 0;  // of its latest request
  std::string salt;
  std::optional<std::string> scales;  // as Examined::scales_of; a slot keeps them when it is erased
  std::vector<uint64_t> checkpoints;
  // If not, `tokens` only stand for what it holds, which has media or differs from a guess.
  bool is_literal = true;

  StoreTerms terms;                       // of its latest request
  bool is_withheld = false;               // from the daemon, at the request's wish
  uint64_t storable_tokens = UINT64_MAX;  // later rows may have been shifted
  uint64_t lossy_tokens = 0;              // restored from quantized rows
  uint64_t restored_tokens = 0;           // a window has no rows from before a restore's
  uint64_t stored_tokens = 0;             // that the daemon has

  bool is_saved = true;
  bool was_offered = false;        // to the daemon, which had no use for it or was down
  Clock::duration unsaved_work{};  // the server's time on it since the last save
  uint64_t file_bytes = 0;         // an estimate until it is saved

  // Takes the unknown reply for the one that the query repeats.
  uint64_t shared_with(const Query& query, const Examined& cache) const;
  // Whether the server may be given the query with this in the slot.
  bool is_safe_for(const Query& query, const Examined& cache) const;
  // How many tokens the server would skip.
  uint64_t usable_for(const Query& query, const Examined& cache) const;
  // Whether a prompt that shares so many tokens is this conversation's next turn, so that nobody wants the
  // rest.
  bool is_continued_by(uint64_t shared_tokens) const;
};

uint64_t common_prefix(const Tokens& one, const Tokens& other);

// A save or a restore moves the whole sequence, and stalls every slot meanwhile.
bool is_worth_moving(uint64_t gained_tokens, uint64_t moved_tokens);

}  // namespace statecache::proxy
