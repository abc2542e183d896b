// Checks the tensors of a file against a manifest, before anything is sent.
#pragma once

#include <span>
#include <vector>

#include "cli/files.h"
#include "cli/safetensors.h"
#include "statecache/manifest.h"

namespace statecache::cli {

struct InputTensor {
  safetensors::Tensor tensor;  // a 0-d tensor has become [1]
  uint64_t first_row = 0;      // above 0 only for a sliding window
};

// Reads the header of a safetensors file. Errors don't name the file.
Result<std::vector<safetensors::Tensor>> list_tensors(const InputFile& file);

// The tensors to offer for a prompt of that length, in the file's order. Empty ones are left out.
Result<std::vector<InputTensor>> check_put_input(const Manifest& manifest, uint64_t tokens,
                                                 std::span<const safetensors::Tensor> tensors);

}  // namespace statecache::cli
