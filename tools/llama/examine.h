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
};

// Whether the model is recurrent or hybrid.
bool has_fixed_state(const llama::Translator& translator);

// Uses the server's first slot, so no request may be running on it.
Result<Examined> examine(const Server& server, const ServerFacts& facts, const CacheSettings& settings);

}  // namespace statecache::proxy
