// Works out whose state a server computes, and how it lays it out.
#pragma once

#include "llama/server.h"
#include "llama/server_command.h"
#include "statecache/llama.h"

namespace statecache::proxy {

struct CacheSettings {
  std::optional<ServerCommand> command;  // nothing for servers that others started
  std::string model;                     // the GGUF, if the server's own path doesn't lead to it
  uint32_t sliding_window = 0;           // if the GGUF doesn't tell
  std::optional<CacheQuantType> cache_type_k;
  std::optional<CacheQuantType> cache_type_v;
  bool transform = false;
  double max_error = 0;
};

struct Examined {
  ServerFacts facts;
  llama::Translator translator;
  std::vector<FileDigest> files;  // that the identity rests on
  bool may_shift_context = false;

  // Fails if the server has been restarted, or has other LoRA scales or weights, since it was examined.
  Status check_unchanged(const Server& server) const;
};

// Whether the model is recurrent or hybrid.
bool has_fixed_state(const llama::Translator& translator);

// Whether a prompt that equals a slot's tokens would abort the server: it has fixed state, and no context
// checkpoints to go back to. For a server that can't be examined. It uses the first slot too.
bool aborts_on_repeat(const Server& server);

// Uses the server's first slot, so no request may be running on it.
Result<Examined> examine(const Server& server, const ServerFacts& facts, const CacheSettings& settings);

}  // namespace statecache::proxy
