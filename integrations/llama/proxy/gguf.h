// What the proxy needs from a GGUF's header.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "statecache/error.h"

namespace statecache::proxy {

struct GgufFacts {
  std::vector<std::string> files;  // all of a split model's
  uint32_t sliding_window = 0;     // at least the one that llama.cpp uses; 0 if unknown
  uint64_t original_context = 0;   // past it, longrope models switch their frequencies; 0 for none
};

Result<GgufFacts> read_gguf(const std::string& path);

}  // namespace statecache::proxy
