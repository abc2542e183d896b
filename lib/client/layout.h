// A caller's view, checked against the manifest, and copies between it and packed rows.
// A Layout refers to the view's memory and page table. It is immutable, so threads may share it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "manifest/geometry.h"
#include "statecache/manifest.h"
#include "statecache/tensor_view.h"

namespace statecache::client {

// All of a tensor's rows at that prefix length, whatever its window. Empty if an extent is zero.
model::Range all_rows(const Manifest& manifest, uint32_t tensor, uint64_t tokens);

// Those values of each of those rows. Packed, it is row after row.
struct Region {
  model::Range rows;
  model::Range values;
};

enum class Stores : uint8_t {
  Cached,
  Streaming,  // past the processor's caches, which is faster for more than they hold
};

class Layout {
 public:
  // For a put of `tokens` tokens.
  static Result<Layout> of_source(const TensorSource& view, const Manifest& manifest, uint32_t tensor,
                                  uint64_t tokens);
  // For a read of the rows `wanted` of a hit of `tokens` tokens.
  static Result<Layout> of_buffer(const TensorBuffer& view, const Manifest& manifest, uint32_t tensor,
                                  uint64_t tokens, model::Range wanted);

  DType dtype() const { return dtype_; }
  model::Range rows() const { return rows_; }  // of the prefix
  uint64_t row_bytes() const;                  // packed

  // The region lies within rows().
  void gather(const Region& region, std::byte* packed) const;
  void scatter(const Region& region, const std::byte* packed, Stores stores) const;

 private:
  struct Axis {
    uint64_t extent = 1;
    int64_t stride_bytes = 0;
  };

  template <class Memory>
  static Result<Layout> of_view(const TensorView<Memory>& view, const Manifest& manifest, uint32_t tensor,
                                uint64_t tokens);
  template <class Copy>
  void for_each_tile(const Region& region, const Copy& copy) const;

  std::byte* data_ = nullptr;  // a source's is only read
  DType dtype_ = DType::F16;
  model::Range rows_;
  int64_t row_stride_bytes_ = 0;
  std::vector<Axis> axes_;  // those of a row, outermost first, merged where they are contiguous
  uint32_t page_rows_ = 0;  // 0: not paged
  int64_t page_stride_bytes_ = 0;
  std::span<const uint32_t> pages_;
};

}  // namespace statecache::client
