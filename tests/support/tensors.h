// Made-up model state. As in a real model, a row depends on the prompt up to its token and on nothing
// after, and a state tensor on the whole prefix. Floats are multiples of 1/16 in [-8, 8), which every
// float dtype holds exactly.
#pragma once

#include <cstddef>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "manifest/geometry.h"
#include "statecache/client.h"

namespace statecache::test {

// A contiguous tensor that owns its bytes.
struct Tensor {
  std::string name;
  DType dtype = DType::F16;
  Shape shape;
  std::vector<std::byte> bytes;

  TensorSource source() const { return {.name = name, .data = bytes.data(), .dtype = dtype, .shape = shape}; }
  TensorBuffer buffer() { return {.name = name, .data = bytes.data(), .dtype = dtype, .shape = shape}; }
  Tensor as(DType float_dtype) const;
  std::vector<float> floats() const;

  bool operator==(const Tensor& other) const;
};
using Tensors = std::vector<Tensor>;

// Its name, shape and checksum, for a failed comparison.
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

// Prompts with one seed are prefixes of each other.
Prompt make_prompt(uint64_t tokens, uint32_t seed = 1);
// The first `shared` tokens of a prompt, then others up to `tokens`.
Prompt branch(const Prompt& prompt, uint64_t shared, uint64_t tokens, uint32_t seed = 2);

// Those rows of a tensor, in the state of the prompt's first `tokens` tokens. A state tensor ignores `rows`.
Tensor make_rows(const Manifest& manifest, const Prompt& prompt, uint64_t tokens, std::string_view name,
                 model::Range rows);
// What a read of a hit of that length returns, and so what a put may give: every tensor that is due.
Tensors make_state(const Manifest& manifest, const Prompt& prompt, std::optional<uint64_t> tokens = {});

// Tensors of the same shapes, filled with a byte pattern.
Tensors blank(Tensors tensors);
std::vector<TensorSource> sources_of(const Tensors& tensors);
std::vector<TensorBuffer> buffers_of(Tensors& tensors);

// Puts make_state() of the whole prompt.
Result<PutResult> put_state(const Client& client, const Manifest& manifest, const Prompt& prompt,
                            const PutOptions& options = {});
// Reads into new tensors with the names, dtypes and shapes of `like`.
Result<Tensors> read_like(const Hit& hit, const Tensors& like, const ReadOptions& options = {});

}  // namespace statecache::test
