#include "manifest/stored_size.h"

#include "manifest/geometry.h"

namespace statecache::model {

uint64_t centered_segments(const TensorSpec& tensor, uint32_t block_tokens, uint64_t rows, uint64_t values) {
  if (!tensor.storage.transform || !nominal_type(tensor) || tensor.role == Role::State || values == 0) {
    return 0;
  }
  const uint64_t piece_rows = piece_values(tensor) / values;
  if (piece_rows < kMinCenteredRows) {
    return 0;
  }
  const auto in_block = [&](uint64_t count) {
    return count / piece_rows + (count % piece_rows >= kMinCenteredRows ? 1 : 0);
  };
  const uint64_t block_rows = std::max<uint64_t>(1, rows_of(tensor, {0, block_tokens}).size());
  return rows / block_rows * in_block(block_rows) + in_block(rows % block_rows);
}

uint64_t first_row_bytes(const TensorSpec& tensor, uint64_t values) {
  const uint64_t exact = row_bytes(tensor.dtype, std::nullopt, values);
  return keeps_first_row(tensor)
             ? exact - std::min(exact, row_bytes(tensor.dtype, nominal_type(tensor), values))
             : 0;
}

uint64_t nominal_bytes(const TensorSpec& tensor, uint32_t block_tokens, uint64_t rows, uint64_t values) {
  return rows * row_bytes(tensor.dtype, nominal_type(tensor), values) +
         centered_segments(tensor, block_tokens, rows, values) * parameter_bytes(Transform::Centered, values);
}

}  // namespace statecache::model
