// Fetches the segments of a lease over one connection, and trusts none before it has checked its place,
// its size and its checksum. For one thread at a time.
#pragma once

#include <functional>
#include <span>
#include <unordered_map>

#include "client/pool.h"
#include "client/range_set.h"
#include "client/scratch.h"

namespace statecache::client {

// What a read wants of one tensor.
struct Wanted {
  uint32_t tensor = 0;
  model::Range rows;
  uint64_t row_values = 0;
};

// The part of a lease that a read is about.
struct ReadScope {
  LeaseId lease{};
  Manifest manifest;
  model::Range tokens;
  Deadline deadline;
};

class SegmentReader {
 public:
  // Takes an index in `wanted`, and a verified segment cut to the rows that the read takes.
  using Sink = std::function<void(size_t, const StoredSegment&)>;

  SegmentReader(Channel channel, const ReadScope& scope) : channel_(std::move(channel)), scope_(scope) {}

  // Succeeds only if every wanted value has gone to the sink exactly once.
  Status read(std::span<const Wanted> wanted, const Sink& sink);

 private:
  struct Progress {
    size_t index = 0;
    Wanted wanted;
    RangeSet values;  // numbered through the tensor, row after row
  };
  enum class Outcome : uint8_t { Complete, AskAgain };

  Result<std::optional<model::ReadCursor>> read_batch(protocol::Read request, const Sink& sink);
  Status check_batch(const protocol::ReadBatch& batch, const PassedFds& passed);
  Status check_item(const model::FileRead::Item& item);
  Result<Outcome> take_items(const protocol::ReadBatch& batch, const PassedFds& passed,
                             protocol::Delivery delivery, size_t& items_done, const Sink& sink);
  bool read_resident(int fd, uint64_t offset, util::MutableBytes bytes, protocol::Delivery delivery);
  Status deliver(const model::FileRead::Item& item, util::Bytes stored, const Sink& sink);
  Error report_damage(const model::FileRead& file, const model::Segment& segment);
  std::string describe(const model::Piece& piece) const;

  Channel channel_;
  const ReadScope& scope_;
  std::unordered_map<uint32_t, Progress> progress_;  // by tensor
  Scratch stored_;
  bool out_of_descriptors_ = false;
};

}  // namespace statecache::client
