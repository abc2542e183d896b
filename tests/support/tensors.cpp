#include "support/tensors.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include "codec/codec.h"
#include "support/must.h"
#include "util/checksum.h"
#include "util/try.h"

namespace statecache::test {
namespace {

uint64_t mix(uint64_t state, uint64_t value) {
  state = (state ^ value) * 0x9e3779b97f4a7c15;
  state = (state ^ (state >> 29)) * 0xd6e8feb86659fd93;
  return state ^ (state >> 32);
}

uint64_t product(std::span<const uint64_t> extents) {
  return std::accumulate(extents.begin(), extents.end(), uint64_t{1}, std::multiplies<>());
}

// A hash for each prefix length from 0 to `tokens`.
std::vector<uint64_t> prefix_hashes(const Prompt& prompt, uint64_t tokens, uint64_t seed) {
  std::vector<uint64_t> hashes = {util::checksum(util::as_bytes(prompt.salt), seed)};
  for (uint64_t position = 0; position < tokens; ++position) {
    uint64_t hash = hashes.back();
    for (const std::vector<uint32_t>& sequence : prompt.tokens) {
      hash = mix(hash, sequence.at(position));
    }
    for (const MediaMark& mark : prompt.marks) {
      hash = mark.position == position ? util::checksum(util::as_bytes(mark.digest), hash) : hash;
    }
    hashes.push_back(hash);
  }
  return hashes;
}

}  // namespace

Tensor Tensor::as(DType float_dtype) const {
  const size_t count = bytes.size() / size_of(dtype);
  Tensor result{name, float_dtype, shape, std::vector<std::byte>(count * size_of(float_dtype))};
  if (count > 0) {
    codec::convert(dtype, bytes.data(), count, float_dtype, result.bytes.data());
  }
  return result;
}

std::vector<float> Tensor::floats() const {
  std::vector<float> values(bytes.size() / size_of(dtype));
  if (!values.empty()) {
    codec::convert(dtype, bytes.data(), values.size(), DType::F32, values.data());
  }
  return values;
}

bool Tensor::operator==(const Tensor& other) const {
  return name == other.name && dtype == other.dtype && shape == other.shape &&
         util::as_text(bytes) == util::as_text(other.bytes);
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  stream << tensor.name << " " << to_string(tensor.dtype) << " ";
  for (const uint64_t extent : tensor.shape) {
    stream << "[" << extent << "]";
  }
  return stream << " #" << util::checksum(tensor.bytes);
}

Prompt make_prompt(uint64_t tokens, uint32_t seed) {
  return branch(Prompt(std::vector<uint32_t>()), 0, tokens, seed);
}

Prompt branch(const Prompt& prompt, uint64_t shared, uint64_t tokens, uint32_t seed) {
  Prompt result = prompt;
  for (std::vector<uint32_t>& sequence : result.tokens) {
    sequence.resize(tokens);
    for (uint64_t position = shared; position < tokens; ++position) {
      sequence[position] = static_cast<uint32_t>(mix(mix(1, seed), position));
    }
  }
  return result;
}

Tensor make_rows(const Manifest& manifest, const Prompt& prompt, uint64_t tokens, std::string_view name,
                 model::Range rows) {
  const uint32_t index = must(manifest.find_tensor(name));
  const TensorSpec& spec = manifest.tensors()[index];
  const std::vector<uint64_t> hashes = prefix_hashes(prompt, tokens, util::checksum(util::as_bytes(name)));
  Tensor tensor{spec.name, is_float(spec.dtype) ? DType::F32 : spec.dtype, manifest.shape(index, tokens)};
  std::vector<uint64_t> row_hashes = {hashes.back()};
  uint64_t outer = 1;
  uint64_t inner = product(tensor.shape);
  if (spec.role != Role::State) {
    const size_t axis = model::token_axis(spec);
    tensor.shape[axis] = rows.size();
    outer = product(std::span(tensor.shape).first(axis));
    inner = product(std::span(tensor.shape).subspan(axis + 1));
    row_hashes.clear();
    for (uint64_t row = rows.begin; row < rows.end; ++row) {
      row_hashes.push_back(hashes.at((row + 1) * spec.shape[axis].n()));
    }
  }
  const size_t element_bytes = size_of(tensor.dtype);
  tensor.bytes.resize(product(tensor.shape) * element_bytes);
  std::byte* next = tensor.bytes.data();
  for (uint64_t before = 0; before < outer; ++before) {
    for (const uint64_t row_hash : row_hashes) {
      for (uint64_t after = 0; after < inner; ++after, next += element_bytes) {
        const uint64_t bits = mix(row_hash, before * inner + after);
        const float value = static_cast<float>(bits % 256) / 16 - 8;
        std::memcpy(next, is_float(spec.dtype) ? static_cast<const void*>(&value) : &bits, element_bytes);
      }
    }
  }
  return tensor.dtype == spec.dtype ? tensor : tensor.as(spec.dtype);
}

Tensors make_state(const Manifest& manifest, const Prompt& prompt, std::optional<uint64_t> tokens) {
  const uint64_t length = tokens.value_or(prompt.length());
  Tensors state;
  for (uint32_t index = 0; index < manifest.tensors().size(); ++index) {
    const TensorSpec& spec = manifest.tensors()[index];
    if (length >= spec.due_at_tokens) {
      state.push_back(
          make_rows(manifest, prompt, length, spec.name, model::rows_of_hit(manifest, index, length)));
    }
  }
  return state;
}

Tensors blank(Tensors tensors) {
  for (Tensor& tensor : tensors) {
    std::ranges::fill(tensor.bytes, std::byte{0x5a});
  }
  return tensors;
}

std::vector<TensorSource> sources_of(const Tensors& tensors) {
  std::vector<TensorSource> sources(tensors.size());
  std::ranges::transform(tensors, sources.begin(), &Tensor::source);
  return sources;
}

std::vector<TensorBuffer> buffers_of(Tensors& tensors) {
  std::vector<TensorBuffer> buffers(tensors.size());
  std::ranges::transform(tensors, buffers.begin(), &Tensor::buffer);
  return buffers;
}

Result<PutResult> put_state(const Client& client, const Manifest& manifest, const Prompt& prompt,
                            const PutOptions& options) {
  const Tensors state = make_state(manifest, prompt);
  return client.put(manifest, prompt, sources_of(state), options);
}

Result<Tensors> read_like(const Hit& hit, const Tensors& like, const ReadOptions& options) {
  Tensors tensors = blank(like);
  SC_TRY(hit.read(buffers_of(tensors), options));
  return tensors;
}

}  // namespace statecache::test
