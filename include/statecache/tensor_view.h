// Describes memory that the caller owns. A view owns nothing, and no call touches the memory after
// it returns.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "statecache/dtype.h"

namespace statecache {

// Rows scattered over pages, as in vLLM. Row r of the view lies at element
//   pages[r / page_rows] * page_stride + (r % page_rows) * strides[token axis].
struct Paging {
  uint32_t page_rows = 0;
  int64_t page_stride = 0;  // in elements
  std::span<const uint32_t> pages;
};

template <class Memory>
struct TensorView {
  std::string name;
  Memory* data = nullptr;
  DType dtype = DType::F16;
  Shape shape;                   // the manifest's axes in its order; the token axis counts this view's rows
  std::vector<int64_t> strides;  // in elements; empty for contiguous. Paging needs them.
  // The prefix's row that this view's row 0 stands for. Left out, a source ends with the prompt's last
  // row, and a buffer starts with the first row that the read returns.
  std::optional<uint64_t> first_row;
  std::optional<Paging> paging;
};

using TensorSource = TensorView<const void>;  // what a put takes
using TensorBuffer = TensorView<void>;        // what a read fills

}  // namespace statecache
