// The safetensors format: a 64-bit length, a JSON header of that length, then the tensors' bytes without
// gaps. These functions do no I/O.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "statecache/dtype.h"
#include "statecache/error.h"
#include "util/bytes.h"

namespace statecache::cli::safetensors {

constexpr size_t kLengthBytes = 8;
constexpr size_t kMaxHeaderBytes = 16 << 20;
constexpr size_t kMaxRank = 32;

struct Tensor {
  std::string name;
  DType dtype = DType::U8;  // U8 for the fp8 types too
  Shape shape;              // empty for a 0-d tensor
  uint64_t offset = 0;      // from the start of the file
  uint64_t bytes = 0;

  bool operator==(const Tensor&) const = default;
};

// The bytes before the first tensor, given the file's first kLengthBytes, or all of a shorter one.
Result<size_t> header_end(util::Bytes start, uint64_t file_bytes);

// The tensors in the file's order, checked to fill it exactly. `start` is the file up to header_end() at
// least.
Result<std::vector<Tensor>> parse(util::Bytes start, uint64_t file_bytes);

// Orders tensors so that each is aligned, sets their offsets and sizes, and returns the bytes that come
// before the first.
Result<std::string> lay_out(std::span<Tensor> tensors, const std::map<std::string, std::string>& metadata);

// Such as "[1, 8, 300]".
std::string format_shape(const Shape& shape);

}  // namespace statecache::cli::safetensors
