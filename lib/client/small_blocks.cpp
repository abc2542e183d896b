#include "client/small_blocks.h"

#include <algorithm>

namespace statecache::client {
namespace {

constexpr uint64_t kMaxPayloadBytes = 128 << 20;

}  // namespace

Result<std::shared_ptr<SmallBlocks>> SmallBlocks::receive(const std::shared_ptr<Pool>& pool,
                                                          const Channel& channel, protocol::GotBlocks& reply,
                                                          const Deadline& deadline) {
  const std::vector<uint32_t>& block_of = reply.block_of;
  const auto is_hit = [&](uint32_t block) {
    return block < reply.blocks.size() && reply.blocks[block].tokens > 0;
  };
  if (block_of.size() != reply.reads.size() || !std::ranges::is_sorted(block_of) ||
      !std::ranges::all_of(block_of, is_hit)) {
    return channel->reject("its reads don't belong to its hits, in order");
  }
  const auto small = std::make_shared<SmallBlocks>(pool, reply.blocks.size());
  small->reads_ = std::move(reply.reads);
  uint64_t bytes = 0;
  for (size_t read = 0; read < block_of.size(); ++read) {
    Block& block = small->blocks_[block_of[read]];
    if (block.reads.empty()) {
      block.offset = bytes;
    }
    block.reads = std::span(small->reads_).subspan(read - block.reads.size(), block.reads.size() + 1);
    for (const model::FileRead::Item& item : small->reads_[read].items) {
      bytes += item.segment.bytes;
    }
  }
  if (bytes != channel->payload_left_bytes() || bytes > kMaxPayloadBytes) {
    return channel->reject(
        fmt::format("its payload has {} bytes, and its segments {}", channel->payload_left_bytes(), bytes));
  }
  if (block_of.empty()) {
    return std::shared_ptr<SmallBlocks>();
  }
  const util::MutableBytes payload = small->memory_.get(bytes);
  SC_TRY(channel->receive_payload(payload, deadline));
  small->payload_ = payload;
  for (size_t block = 0; block < reply.blocks.size(); ++block) {
    if (small->has(block)) {
      small->leases_.push_back(reply.blocks[block].lease);
    }
  }
  return small;
}

void SmallBlocks::release() noexcept {
  if (++released_ == leases_.size()) {
    pool_->release_leases(leases_);
  }
}

Result<bool> SmallBlocks::read(size_t block, SegmentChecker& checker,
                               const SegmentChecker::Sink& sink) const {
  // Calls `visit` with each segment that has wanted rows, cut to those.
  const auto for_each_segment = [&](const auto& visit) -> Status {
    uint64_t offset = blocks_[block].offset;
    for (const model::FileRead& read : blocks_[block].reads) {
      for (model::FileRead::Item item : read.items) {
        const util::Bytes stored =
            payload_.subspan(std::exchange(offset, offset + item.segment.bytes), item.segment.bytes);
        item.rows = item.rows.clip(checker.wanted_rows(item.segment.piece.tensor));
        if (!item.rows.empty()) {
          SC_TRY(visit(read.key, item, stored));
        }
      }
    }
    return {};
  };
  bool is_whole = true;
  SC_TRY(for_each_segment([&](const Digest& key, const model::FileRead::Item& item, util::Bytes stored) {
    is_whole &= model::segment_checksum(key, item.segment, stored) == item.segment.checksum;
    return checker.check(item);
  }));
  if (!is_whole) {
    return false;
  }
  SC_TRY(for_each_segment([&](const Digest&, const model::FileRead::Item& item, util::Bytes stored) {
    return checker.deliver(item, stored, sink);
  }));
  SC_TRY(checker.check_complete());
  return true;
}

}  // namespace statecache::client
