// The functions of codec.h on a kernel set of the caller's choice.
#pragma once

#include <cstddef>

#include "codec/codec.h"
#include "codec/kernels.h"

namespace statecache::codec {

// Thread-safe. Borrows the kernel set, which must outlive it.
class Codec {
 public:
  explicit Codec(const KernelSet& kernels) : kernels_(&kernels) {}

  [[nodiscard]] bool encode(CacheQuantType type, DType dtype, const void* input, Rows rows,
                            void* output) const;
  void decode(CacheQuantType type, const void* input, Rows rows, DType dtype, void* output) const;
  // Returns whether each finite value would still be finite if it were converted back.
  bool convert(DType from, const void* input, size_t count, DType to, void* output) const;
  bool all_finite(DType dtype, const void* input, size_t count) const;

 private:
  const KernelSet* kernels_;
};

}  // namespace statecache::codec
