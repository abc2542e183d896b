#include "cli/put_input.h"

#include <algorithm>

#include "cli/report.h"
#include "manifest/geometry.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using Kind = StateTensorDimension::Kind;

std::string explain_axis(const StateTensorDimension& axis, uint64_t tokens) {
  switch (axis.kind()) {
    case Kind::Batch:
      return "the manifest's batch";
    case Kind::PrefixTokens:
      return "the prompt's tokens";
    case Kind::PrefixTokensDiv:
      return fmt::format("{} div {}", count_of(tokens, "token"), axis.n());
    case Kind::PrefixTokensRem:
      return fmt::format("{} mod {}", count_of(tokens, "token"), axis.n());
    case Kind::Fixed:
    case Kind::Scalar:
      break;
  }
  return "fixed by the manifest";
}

// `least` is the shape that a get would return, which only a window's token axis may exceed.
Status check_shape(const TensorSpec& spec, const Shape& least, const Shape& shape, uint64_t tokens) {
  const std::string found =
      fmt::format("tensor {} has shape {}", util::quote(spec.name), safetensors::format_shape(shape));
  if (shape.size() != least.size()) {
    return util::invalid("{}; expected rank {}: {}", found, least.size(), safetensors::format_shape(least));
  }
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (spec.window > 0 && axis == model::token_axis(spec)) {
      if (shape[axis] < least[axis] || shape[axis] > tokens) {
        return util::invalid("{}: axis {} is {}; expected the latest {} to {} rows of a window of {}", found,
                             axis, shape[axis], least[axis], tokens, spec.window);
      }
    } else if (shape[axis] != least[axis]) {
      return util::invalid("{}: axis {} is {}; expected {} ({})", found, axis, shape[axis], least[axis],
                           explain_axis(spec.shape[axis], tokens));
    }
  }
  return {};
}

Result<InputTensor> check_tensor(const Manifest& manifest, uint32_t index, uint64_t tokens,
                                 safetensors::Tensor tensor) {
  const TensorSpec& spec = manifest.tensors()[index];
  if (tensor.dtype != spec.dtype) {
    return util::invalid("tensor {} has dtype {}; expected {}", util::quote(spec.name),
                         to_string(tensor.dtype), to_string(spec.dtype));
  }
  if (tensor.bytes > 0 && tokens < spec.due_at_tokens) {
    return util::invalid("tensor {} exists only from {} on, and the prompt has {}", util::quote(spec.name),
                         count_of(spec.due_at_tokens, "token"), tokens);
  }
  if (tensor.shape.empty() && spec.shape.front().kind() == Kind::Scalar) {
    tensor.shape = {1};
  }
  SC_TRY(check_shape(spec, manifest.shape(index, tokens), tensor.shape, tokens));
  const uint64_t first_row = spec.window > 0 ? tokens - tensor.shape[model::token_axis(spec)] : 0;
  return InputTensor{std::move(tensor), first_row};
}

Status check_complete(const Manifest& manifest, uint64_t tokens, const std::vector<bool>& given) {
  const std::vector<TensorSpec>& specs = manifest.tensors();
  bool has_rows = false;
  bool has_state = false;
  for (size_t index = 0; index < specs.size(); ++index) {
    has_rows |= specs[index].role != Role::State;
    has_state |= specs[index].role == Role::State && given[index];
  }
  for (uint32_t index = 0; index < specs.size(); ++index) {
    const TensorSpec& spec = specs[index];
    if (given[index] || model::rows_of_hit(manifest, index, tokens).empty()) {
      continue;
    }
    const bool is_state = spec.role == Role::State;
    // Where there is nothing but state, a put without it would store nothing.
    if (!is_state || (!spec.optional && (has_state || !has_rows))) {
      return util::invalid(
          "tensor {} is missing; expected {} {}{}", util::quote(spec.name), to_string(spec.dtype),
          safetensors::format_shape(manifest.shape(index, tokens)),
          is_state && has_state ? ", since the file must hold all of the state tensors or none" : "");
    }
  }
  return {};
}

}  // namespace

Result<std::vector<safetensors::Tensor>> list_tensors(const InputFile& file) {
  std::vector<std::byte> start(std::min<uint64_t>(file.size(), safetensors::kLengthBytes));
  SC_TRY(file.read(0, start));
  SC_ASSIGN(const size_t header_end, safetensors::header_end(start, file.size()));
  start.resize(header_end);
  SC_TRY(file.read(0, start));
  return safetensors::parse(start, file.size());
}

Result<std::vector<InputTensor>> check_put_input(const Manifest& manifest, uint64_t tokens,
                                                 std::span<const safetensors::Tensor> tensors) {
  std::vector<InputTensor> inputs;
  std::vector<bool> given(manifest.tensors().size());
  for (const safetensors::Tensor& tensor : tensors) {
    SC_ASSIGN(const uint32_t index, manifest.find_tensor(tensor.name));
    SC_ASSIGN(InputTensor input, check_tensor(manifest, index, tokens, tensor));
    if (tensor.bytes > 0) {
      given[index] = true;
      inputs.push_back(std::move(input));
    }
  }
  SC_TRY(check_complete(manifest, tokens, given));
  return inputs;
}

}  // namespace statecache::cli
