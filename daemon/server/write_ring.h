// The daemon's end of a connection's ring, and which of its slots are in use. For one thread at a time.
#pragma once

#include <array>

#include "daemon/server/frame_memory.h"
#include "protocol/ring.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::daemon {

class WriteRing {
 public:
  // Fails with Busy if there is no room, and the client then writes through the socket.
  static Result<WriteRing> open(ByteLimit& limit) {
    std::shared_ptr<void> allowed = limit.take(protocol::kRingBytes);
    if (allowed == nullptr) {
      return util::fail(ErrorCode::Busy, "the daemon has as many rings as it may");
    }
    SC_ASSIGN(util::UniqueFd fd, protocol::RingMemory::create());
    SC_ASSIGN(auto memory, protocol::RingMemory::map(fd.get(), protocol::RingMemory::Access::Read));
    return WriteRing(std::move(allowed), std::move(fd), std::move(memory));
  }

  // For the client, once.
  util::UniqueFd take_descriptor() { return std::move(descriptor_); }

  // Memory for the next write's message, which stays until that write has finished.
  Buffer& next_message() { return messages_[writes_ % protocol::kRingSlots]; }
  // Returns the write's number.
  uint64_t start_write() {
    is_busy_[writes_ % protocol::kRingSlots] = true;
    return writes_++;
  }
  util::Bytes slot_of(uint64_t write) const { return memory_.slot_of(write); }
  void finish_write(uint64_t write) { is_busy_[write % protocol::kRingSlots] = false; }
  // Whether the latest write may be answered, which lets the client fill an earlier one's slot again.
  bool may_answer() const {
    return !is_busy_[(writes_ + protocol::kRingSlots - 1 - protocol::kRingWritesUnderWay) %
                     protocol::kRingSlots];
  }

 private:
  WriteRing(std::shared_ptr<void> allowed, util::UniqueFd descriptor, protocol::RingMemory memory)
      : allowed_(std::move(allowed)), descriptor_(std::move(descriptor)), memory_(std::move(memory)) {}

  std::shared_ptr<void> allowed_;
  util::UniqueFd descriptor_;
  protocol::RingMemory memory_;
  std::array<Buffer, protocol::kRingSlots> messages_;
  std::array<bool, protocol::kRingSlots> is_busy_{};
  uint64_t writes_ = 0;
};

}  // namespace statecache::daemon
