#pragma once

#include <memory>

#include "util/bytes.h"

namespace statecache::client {

// Working memory that starts on a cache line and isn't cleared. For one thread at a time.
class Scratch {
 public:
  // Growing loses the content.
  util::MutableBytes get(size_t bytes) {
    if (bytes > lines_ * sizeof(Line) || memory_ == nullptr) {
      const size_t lines = bytes / sizeof(Line) + 1;
      memory_ = std::make_unique_for_overwrite<Line[]>(lines);
      lines_ = lines;
    }
    return {reinterpret_cast<std::byte*>(memory_.get()), bytes};
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };

  std::unique_ptr<Line[]> memory_;
  size_t lines_ = 0;
};

}  // namespace statecache::client
