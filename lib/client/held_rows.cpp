#include "client/held_rows.h"

#include <algorithm>

namespace statecache::client {

model::Range HeldRows::rows_with(const Layout& source) const {
  return {source.rows().begin > rows_.end ? source.rows().begin : rows_.begin,
          std::max(source.rows().end, rows_.end)};
}

void HeldRows::append(const Layout& source, uint64_t row_values, uint64_t last_end_row) {
  const model::Range wanted = rows_with(source);
  if (wanted.begin != rows_.begin) {
    rows_ = {wanted.begin, wanted.begin};
  }
  if (wanted == rows_) {
    return;
  }
  row_bytes_ = row_values * size_of(source.dtype());
  if (wanted.size() > capacity_rows_) {
    // Spare room costs no memory until it is written.
    const uint64_t capacity_rows = std::min(2 * wanted.size() + 256, last_end_row - wanted.begin);
    auto memory = std::make_unique_for_overwrite<std::byte[]>(capacity_rows * row_bytes_);
    std::copy_n(memory_.get(), bytes(), memory.get());
    memory_ = std::move(memory);
    capacity_rows_ = capacity_rows;
  }
  source.gather({{rows_.end, wanted.end}, {0, row_values}}, memory_.get() + bytes());
  rows_ = wanted;
}

void HeldRows::truncate(uint64_t end_row) {
  rows_ = {std::min(rows_.begin, end_row), std::min(rows_.end, end_row)};
}

TensorSource HeldRows::source(const Manifest& manifest, uint32_t tensor, uint64_t tokens) const {
  const TensorSpec& spec = manifest.tensors()[tensor];
  TensorSource source{
      .name = spec.name, .data = memory_.get(), .dtype = spec.dtype, .shape = manifest.shape(tensor, tokens)};
  if (spec.role == Role::State) {
    return source;
  }
  const size_t token_axis = model::token_axis(spec);
  source.shape[token_axis] = rows_.size();
  source.strides.resize(source.shape.size());
  int64_t stride = 1;
  for (size_t axis = source.shape.size(); axis-- > 0;) {
    if (axis != token_axis) {
      source.strides[axis] = stride;
      stride *= static_cast<int64_t>(source.shape[axis]);
    }
  }
  source.strides[token_axis] = stride;
  return source;
}

}  // namespace statecache::client
