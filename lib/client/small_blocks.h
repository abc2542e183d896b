// The keyed blocks that came with the answer to their lookup, so that reading them takes no further request.
// Their Hits share it, from any thread.
#pragma once

#include <atomic>

#include "client/pool.h"
#include "client/scratch.h"
#include "client/segment_checker.h"

namespace statecache::client {

class SmallBlocks {
 public:
  // Takes the reply's reads, and receives its payload. Null if it has none.
  static Result<std::shared_ptr<SmallBlocks>> receive(const std::shared_ptr<Pool>& pool,
                                                      const Channel& channel, protocol::GotBlocks& reply,
                                                      const Deadline& deadline);

  SmallBlocks(std::shared_ptr<Pool> pool, size_t blocks) : pool_(std::move(pool)), blocks_(blocks) {}

  bool has(size_t block) const { return !blocks_[block].reads.empty(); }
  // Once for each block that it has. The last call ends all of their leases, with one message.
  void release() noexcept;
  // False, and nothing has gone to the sink, if the block fails a checksum. A read from the daemon then
  // reports the damage.
  Result<bool> read(size_t block, SegmentChecker& checker, const SegmentChecker::Sink& sink) const;

 private:
  struct Block {
    std::span<const model::FileRead> reads;
    uint64_t offset = 0;  // in the payload
  };

  const std::shared_ptr<Pool> pool_;
  std::vector<Block> blocks_;
  std::vector<LeaseId> leases_;
  std::atomic<size_t> released_ = 0;
  std::vector<model::FileRead> reads_;
  Scratch memory_;
  util::Bytes payload_;
};

}  // namespace statecache::client
