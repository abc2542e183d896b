// Works out the type of each of a model's layers, from any of the ways in which configs tell it. No I/O.
#pragma once

#include <vector>

#include "cli/models/hf_config.h"

namespace statecache::cli {

enum class LayerType : uint8_t {
  Stateless,  // feed-forward only, or it reads another layer's cache
  Full,
  Sliding,
  Chunked,
  Indexed,            // full attention, and the keys by which an indexer picks tokens
  CompressedSparse,   // a window, overlapping pooled groups, and an indexer over those
  HeavilyCompressed,  // a window and pooled groups
  Recurrent,
  Parallel,  // full attention beside a recurrent mixer
};

struct HfLayer {
  LayerType type = LayerType::Full;
  HfConfig config;  // with the fields that this layer has for itself
};

// Layers for multi-token prediction are left out, as transformers leaves them out of the cache.
Result<std::vector<HfLayer>> hf_layers(const HfConfig& config);

}  // namespace statecache::cli
