// Checks the place and size of each segment of a read, and that every wanted value comes exactly once. Each
// of its errors means that the daemon's reply is malformed. For one thread at a time.
#pragma once

#include <functional>
#include <span>

#include "client/range_set.h"
#include "statecache/client.h"
#include "tensor/segment.h"

namespace statecache::client {

// What a read wants of one tensor.
struct Wanted {
  uint32_t tensor = 0;
  model::Range rows;
  uint64_t row_values = 0;
};

class SegmentChecker {
 public:
  // Takes an index in `wanted`, and a verified segment cut to the rows that the read takes. A packed one is
  // whole, and PackedValues::parse() takes it.
  using Sink = std::function<void(size_t, const StoredSegment&)>;

  // It borrows the manifest.
  SegmentChecker(const Manifest& manifest, std::span<const Wanted> wanted);

  // Those that have rows, ascending.
  std::vector<uint32_t> tensors() const;
  // Empty if the tensor isn't wanted.
  model::Range wanted_rows(uint32_t tensor) const;

  // Before its bytes are read.
  Status check(const model::FileRead::Item& item) const;
  // Once they have passed their checksum.
  Status deliver(const model::FileRead::Item& item, util::Bytes stored, const Sink& sink);
  Status check_complete() const;

  std::string describe(const model::Piece& piece) const;

 private:
  struct Progress {
    size_t index = 0;
    Wanted wanted;
    RangeSet values;  // numbered through the tensor, row after row
  };

  // The end of progress_ if it isn't wanted.
  size_t place_of(uint32_t tensor) const;

  const Manifest& manifest_;
  std::vector<Progress> progress_;  // by tensor
};

}  // namespace statecache::client
