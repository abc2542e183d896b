// The memory that holds frames while they are read and handled.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "util/bytes.h"

namespace statecache::daemon {

// Bytes that connections share. Thread-safe.
class ByteLimit {
 public:
  explicit ByteLimit(uint64_t bytes) : left_(bytes) {}

  // It gives them back when the last copy of the result goes. Null if there aren't as many left.
  std::shared_ptr<void> take(uint64_t bytes) {
    for (uint64_t left = left_; left >= bytes;) {
      if (left_.compare_exchange_weak(left, left - bytes)) {
        return {this, [bytes](ByteLimit* self) { self->left_ += bytes; }};
      }
    }
    return nullptr;
  }

 private:
  std::atomic<uint64_t> left_;
};

// Memory that isn't touched before the bytes arrive. For one thread at a time.
class Buffer {
 public:
  util::MutableBytes resize(size_t size) {
    if (size > capacity_) {
      memory_ = std::make_unique_for_overwrite<std::byte[]>(size);
      capacity_ = size;
    }
    return {memory_.get(), size};
  }

 private:
  std::unique_ptr<std::byte[]> memory_;
  size_t capacity_ = 0;
};

}  // namespace statecache::daemon
