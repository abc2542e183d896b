// ggml's codecs, loaded at run time from a build for this processor. For one thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "statecache/cache_type.h"

namespace statecache::bench {

// ggml quantizes only f32, so f16 passes through a row of f32 that stays in the first-level cache.
class GgmlCodec {
 public:
  static constexpr size_t kLongestRow = 4096;

  // The choices that ggml leaves to its caller.
  struct Route {
    bool reference = false;  // encode with the `_ref` function, not the CPU backend's
    size_t row_values = 0;   // whole groups, up to kLongestRow
  };

  // `directory` holds libggml-cpu.so, which stays loaded. `type` has groups. Throws std::runtime_error.
  GgmlCodec(const std::string& directory, CacheQuantType type);

  // The values are whole rows.
  void encode(Route route, std::span<const uint16_t> halves, std::byte* output);
  void decode(Route route, const std::byte* input, std::span<uint16_t> halves);

 private:
  using FromFloats = void (*)(const float*, void*, int64_t);
  using ToFloats = void (*)(const void*, float*, int64_t);

  CacheQuantType type_;
  ToFloats widen_;
  FromFloats narrow_;
  FromFloats quantize_;
  FromFloats quantize_reference_;
  ToFloats dequantize_;
  alignas(64) float row_[kLongestRow] = {};
};

}  // namespace statecache::bench
