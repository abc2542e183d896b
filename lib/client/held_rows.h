// A copy of one tensor's latest rows, packed row after row. For one thread at a time.
#pragma once

#include <memory>

#include "client/layout.h"

namespace statecache::client {

class HeldRows {
 public:
  // Empty, and ready for that row.
  explicit HeldRows(uint64_t first_row = 0) : rows_{first_row, first_row} {}

  model::Range rows() const { return rows_; }
  uint64_t bytes() const { return rows_.size() * row_bytes_; }

  // The rows that it would have after append().
  model::Range rows_with(const Layout& source) const;

  // Copies the source's rows that follow those held; after a gap, it holds the source's alone. Room is made
  // for later rows too, though none past `last_end_row`.
  void append(const Layout& source, uint64_t row_values, uint64_t last_end_row);
  void truncate(uint64_t end_row);

  // The rows as a source for a put of `tokens` tokens, valid until the next change.
  TensorSource source(const Manifest& manifest, uint32_t tensor, uint64_t tokens) const;

 private:
  model::Range rows_;
  uint64_t row_bytes_ = 0;
  uint64_t capacity_rows_ = 0;
  std::unique_ptr<std::byte[]> memory_;
};

}  // namespace statecache::client
