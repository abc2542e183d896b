// The tensors that a model's cache holds, and the manifest that describes them. Plain values, no I/O.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "statecache/manifest.h"

namespace statecache::cli {

constexpr uint64_t kMaxModelLayers = 1024;
constexpr uint64_t kMaxModelExtent = 1 << 24;  // so that no product of two overflows

struct CacheAxis {
  enum class Kind : uint8_t { Fixed, Tokens, Groups, UnfinishedGroup };

  uint64_t size = 0;  // the extent, or the tokens in a group
  Kind kind = Kind::Fixed;

  bool operator==(const CacheAxis&) const = default;
};
constexpr CacheAxis kTokenAxis = {.kind = CacheAxis::Kind::Tokens};

struct CacheTensor {
  std::string name;  // within its layer
  Role role = Role::State;
  std::vector<CacheAxis> axes;  // after the batch
  uint64_t window = 0;
  std::optional<DType> dtype;  // nothing: the model's

  bool operator==(const CacheTensor&) const = default;
};
using CacheTensors = std::vector<CacheTensor>;

// Rope frequencies that change once a sequence is longer than `tokens`. The same prefix then has other keys.
struct RopeSwitch {
  uint64_t tokens = 0;
  bool is_continuous = false;  // they go on changing with each further token
};

struct CacheLayout {
  std::string model_type;
  std::string engine;
  std::vector<CacheTensors> layers;
  std::optional<DType> dtype;  // nothing if the model's files don't tell
  std::map<std::string, std::string> extra;
  std::optional<RopeSwitch> rope_switch;
};

struct StorageSetting {
  std::optional<CacheQuantType> keys;  // also for the role `rows`
  std::optional<CacheQuantType> values;
  bool transform = false;
};

// The layout must have a dtype.
std::string manifest_text(const CacheLayout& layout, const std::string& weights,
                          const StorageSetting& storage = {});

// The bytes that transformers holds beyond the manifest's, since it pads each unfinished group to a whole
// one. The layout's manifest must be valid.
uint64_t group_padding_bytes(const CacheLayout& layout, uint64_t tokens);

// "can't describe <subject>: <reason>", and what to do instead.
Error cannot_describe(std::string_view subject, std::string_view reason, std::string_view alternative);

}  // namespace statecache::cli
