// Fetches the segments of leases over one connection, and passes on none before it has checked its checksum.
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
};

// What a read wants of one hit, and where that goes. It borrows the first two.
struct HitRead {
  const ReadScope* scope = nullptr;
  std::span<const Wanted> wanted;
  SegmentChecker::Sink sink;
};

class SegmentReader {
 public:
  // It borrows the deadline.
  SegmentReader(Channel channel, const Deadline& deadline)
      : channel_(std::move(channel)), deadline_(deadline) {}

  // These succeed only if every wanted value has gone to its sink.
  Status read(const HitRead& hit);
  // For hits whose every token is wanted. Those with the same manifest and tensors share requests.
  Status read_whole(std::span<const HitRead> hits);

 private:
  enum class Outcome : uint8_t { Complete, AskAgain };

  struct Progress {
    explicit Progress(const HitRead& read) : hit(read), checker(read.scope->manifest, read.wanted) {}

    const HitRead& hit;
    SegmentChecker checker;
  };
  // One block of a batch.
  struct Entry {
    const model::FileRead* file = nullptr;
    Progress* progress = nullptr;
    size_t descriptor = 0;
  };

  // Reads the first few hits with one request, and returns how many. It may be none.
  Result<size_t> read_some_whole(std::span<const HitRead> hits);
  template <class Request>
  Result<typename Request::Reply> read_batch(Request request, std::span<Progress> hits);
  Result<std::vector<Entry>> entries_of(const protocol::ReadBatch& batch, std::span<Progress> hits);
  Result<std::vector<Entry>> entries_of(const protocol::BlockReads& batch, std::span<Progress> hits);
  Status check_batch(std::span<Entry> entries, const PassedFds& passed);
  // Gives up the connection if the check failed.
  Status blame_daemon(Status status);
  Result<Outcome> take_items(std::span<const Entry> entries, const PassedFds& passed,
                             protocol::Delivery delivery, size_t& items_done);
  bool read_resident(int fd, uint64_t offset, util::MutableBytes bytes, protocol::Delivery delivery);
  Error report_damage(const Entry& entry, const model::Segment& segment);

  Channel channel_;
  const Deadline& deadline_;
  Scratch stored_;
  bool out_of_descriptors_ = false;
};

}  // namespace statecache::client
