// One end's mapping of a ring, which lasts as long as this does. Threads may share it.
//
// The memory is sealed against shrinking, so unlike a file's mapping it can't raise SIGBUS.
#pragma once

#include <memory>

#include "protocol/messages.h"
#include "util/bytes.h"
#include "util/unique_fd.h"

namespace statecache::protocol {

class RingMemory {
 public:
  enum class Access : uint8_t { Read, Write };

  // The descriptor of new memory, for both ends to map. It fails with Busy.
  static Result<util::UniqueFd> create();
  // It borrows the descriptor, and refuses one that isn't such memory.
  static Result<RingMemory> map(int fd, Access access);

  // The slot of the ring's write with that number.
  util::MutableBytes slot_of(uint64_t write) const {
    return {memory_.get() + write % kRingSlots * kRingSlotBytes, kRingSlotBytes};
  }

 private:
  struct Unmap {
    void operator()(std::byte* memory) const;
  };

  explicit RingMemory(void* memory) : memory_(static_cast<std::byte*>(memory)) {}

  std::unique_ptr<std::byte, Unmap> memory_;
};

}  // namespace statecache::protocol
