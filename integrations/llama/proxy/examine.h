// Works out whose state a server computes, how it lays it out, and what it does with its slots.
#pragma once

#include "llama/proxy/infill.h"
#include "llama/proxy/server_command.h"
#include "model_files/file_digest.h"
#include "statecache/llama.h"

namespace statecache::proxy {

constexpr uint64_t kDefaultCacheRamBytes = uint64_t{8} << 30;  // as llama-server has it

struct CacheSettings {
  std::vector<std::string> command;  // empty for servers that others started
  std::string model;                 // the GGUF, if the server's own path doesn't lead to it
  uint32_t sliding_window = 0;       // if the GGUF doesn't tell
  uint64_t upstream_cache_ram_bytes = kDefaultCacheRamBytes;
  std::optional<CacheQuantType> cache_type_k;
  std::optional<CacheQuantType> cache_type_v;
  bool transform = false;
  double max_error = 0;
};

// How a server that the proxy started was started.
struct Launch {
  ServerCommand command;
  pid_t pid = 0;
};

// What follows from a server's build, model and options.
struct Behaviour {
  uint64_t cache_ram_bytes = 0;  // what the user allows for prompts outside the slots
  bool reuses_by_default = true;
  bool hides_slots = false;   // from clients: the proxy needs /slots itself
  bool shares_cells = false;  // its slots have one unified cache
  bool clears_idle_slots = false;
  bool attends_to_idle_cells = false;  // so that they slow every request; current flash attention skips them

  bool keeps_checkpoints = false;
  bool saves_checkpoints = false;  // in slot files; otherwise they also outlast a restore
  bool aborts_on_repeat = false;   // on a prompt that equals a slot's tokens

  // With --swa-full it cuts a window back to any token, also a restored one that lacks the earlier rows.
  bool cuts_windows = false;
  bool may_cut_windows = false;
  // Rows that it has shifted aren't those of their new prefix.
  bool may_shift_context = false;
  bool shifts_chunks = false;  // --cache-reuse
};

// Immutable, so threads may share it.
struct Examined {
  ServerFacts facts;
  std::vector<Lora> loras;
  std::string loras_digest;  // of all of their files, whatever their scales
  llama::Translator translator;
  std::vector<model_files::FileDigest> files;  // that the identity rests on
  Behaviour behaviour;
  std::optional<InfillTemplate> infill;

  // Fails if the server has been restarted, or has other LoRA scales or weights, since it was examined.
  Status check_unchanged(const Server& server) const;
  // Names the scales that a request's `lora` field gives. Empty for the server's own.
  std::string scales_of(const Json& lora) const;
};

// Whether a request to /v1/messages can carry llama.cpp's own fields, such as the slot.
bool takes_message_fields(const Server& server);

// Leaves the server's slots empty, so no request may be running on it. `launch` is null for an upstream.
Result<Examined> examine(const Server& server, const ServerFacts& facts, const CacheSettings& settings,
                         const Launch* launch);

}  // namespace statecache::proxy
