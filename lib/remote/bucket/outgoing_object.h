// The bytes of an object that is to be uploaded: an envelope, and then the segments of some blocks. Most stay
// in their files until they are read. It borrows the store and the parts. Thread-safe.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "store/transfer/exporter.h"

namespace statecache::remote {

class OutgoingObject {
 public:
  // It reads the blocks through, so that a rotten disk never reaches the bucket.
  static Result<OutgoingObject> of_blocks(store::Exporter& store, const std::string& name,
                                          std::span<const store::ExportPlan::Part> parts);
  explicit OutgoingObject(std::string envelope) { append(std::move(envelope)); }

  uint64_t bytes() const { return pieces_.empty() ? 0 : pieces_.back().in_object.end; }
  Status read(uint64_t offset, util::MutableBytes output) const;

 private:
  struct Piece {
    store::Range in_object;
    std::string text;  // or else it lies in a file
    const store::ExportPlan::Part* part = nullptr;
    uint64_t file_offset = 0;
  };

  explicit OutgoingObject(store::Exporter& store) : store_(&store) {}

  void append(std::string text);
  void append(const store::ExportPlan::Part& part, store::Range in_file);
  void append(const OutgoingObject& other, store::Range wanted);
  std::span<const Piece> pieces_in(store::Range wanted) const;

  store::Exporter* store_ = nullptr;
  std::vector<Piece> pieces_;
};

}  // namespace statecache::remote
