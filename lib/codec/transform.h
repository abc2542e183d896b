// Quantization behind a transform. docs/codecs.md defines the bytes.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "codec/codec.h"
#include "codec/kernels.h"

namespace statecache::codec {

// The transform of one segment. Immutable, so threads may share it. It borrows the kernel set, and every
// set gives the same bytes. Types here have groups.
class ChannelTransform {
 public:
  // For rows of `values` values. Without parameters it only rotates.
  ChannelTransform(size_t values, std::span<const std::byte> parameters,
                   const KernelSet& kernels = supported_kernels().back());

  // The means of those finite rows, or none where their bytes would do more good as wider codes.
  static std::vector<std::byte> fit(DType dtype, const void* input, Rows rows);

  // False where the type can't hold the transformed values. The way back may still overflow `dtype`.
  [[nodiscard]] bool encode(CacheQuantType type, DType dtype, const void* input, size_t rows,
                            void* output) const;
  void decode(CacheQuantType type, const void* input, size_t rows, DType dtype, void* output) const;

 private:
  const float* means_from(size_t value) const;

  const KernelSet* kernels_;
  size_t values_;
  std::vector<float> means_;  // padded to whole groups; empty for zeros
};

}  // namespace statecache::codec
