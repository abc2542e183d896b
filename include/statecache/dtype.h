// Element types and shapes. Plain values, safe to share between threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "statecache/error.h"

namespace statecache {

// U8 carries whatever an engine has packed already, such as fp8.
enum class DType : uint8_t { F64, F32, F16, BF16, I32, U32, I64, U8 };

constexpr size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::F64:
    case DType::I64:
      return 8;
    case DType::F32:
    case DType::I32:
    case DType::U32:
      return 4;
    case DType::F16:
    case DType::BF16:
      return 2;
    case DType::U8:
      break;
  }
  return 1;
}

constexpr bool is_float(DType dtype) {
  return dtype <= DType::BF16;
}

std::string_view to_string(DType dtype);
Result<DType> parse_dtype(std::string_view name);

using Shape = std::vector<uint64_t>;

}  // namespace statecache
