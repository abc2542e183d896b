// Fetches the segments of a lease over one connection, and passes on none before it has checked its checksum.
// For one thread at a time.
#pragma once

#include "client/pool.h"
#include "client/scratch.h"
#include "client/segment_checker.h"

namespace statecache::client {

// The part of a lease that a read is about.
struct ReadScope {
  LeaseId lease{};
  Manifest manifest;
  model::Range tokens;
  Deadline deadline;
};

class SegmentReader {
 public:
  using Sink = SegmentChecker::Sink;

  SegmentReader(Channel channel, const ReadScope& scope) : channel_(std::move(channel)), scope_(scope) {}

  // Succeeds only if every wanted value has gone to the sink exactly once.
  Status read(std::span<const Wanted> wanted, const Sink& sink);

 private:
  enum class Outcome : uint8_t { Complete, AskAgain };

  Result<std::optional<model::ReadCursor>> read_batch(protocol::Read request, const Sink& sink);
  Status check_batch(const protocol::ReadBatch& batch, const PassedFds& passed);
  Status blame_daemon(Status status);
  bool shares_descriptor(const protocol::ReadBatch& batch, size_t index) const;
  Result<Outcome> take_items(const protocol::ReadBatch& batch, const PassedFds& passed,
                             protocol::Delivery delivery, size_t& items_done, const Sink& sink);
  bool read_resident(int fd, uint64_t offset, util::MutableBytes bytes, protocol::Delivery delivery);
  Error report_damage(const model::FileRead& file, const model::Segment& segment);

  Channel channel_;
  const ReadScope& scope_;
  std::optional<SegmentChecker> checker_;  // of the read that is under way
  Scratch stored_;
  bool out_of_descriptors_ = false;
};

}  // namespace statecache::client
