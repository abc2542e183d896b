// An object's segments as they lie in a bucket. From version 2, the exponent codes of each packed one are
// compressed further, which costs a put and a read no time. docs/store-format.md specifies it. Each class is
// for one thread at a time.
#pragma once

#include <deque>
#include <functional>
#include <span>

#include "store/index/records.h"
#include "util/bytes.h"

namespace statecache::remote {

// Where the exponent codes lie, in order, if the blocks' segments follow one another.
std::vector<store::Range> code_planes_of(std::span<const store::BlockFooter> footers);

// The bytes that stand for those codes in an object.
Result<std::string> compress_codes(util::Bytes codes);

// Gives the segments back as they were stored, from a body that comes in parts.
class BodyExpander {
 public:
  using Sink = std::function<Status(util::Bytes bytes)>;

  explicit BodyExpander(std::vector<store::Range> planes) : planes_(planes.begin(), planes.end()) {}

  // A fault in the bytes is Damaged.
  Status write(util::Bytes bytes, const Sink& sink);

 private:
  Status take_frame(util::Bytes& bytes, const Sink& sink);

  std::deque<store::Range> planes_;  // those still to come
  uint64_t offset_ = 0;              // in the stored bytes
  std::string frame_;                // what has come of the next, with its length
};

}  // namespace statecache::remote
