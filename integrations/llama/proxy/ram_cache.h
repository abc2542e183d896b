// The slot files that one replica saved last. They take the place of the server's own RAM cache, and serve
// what the daemon doesn't have or take. Thread-safe.
#pragma once

#include <list>
#include <mutex>

#include "llama/proxy/slot_content.h"

namespace statecache::proxy {

struct SavedSlot {
  SlotContent content;  // what a slot holds once the file is restored
  std::shared_ptr<const SlotFile> file;
};

class RamCache {
 public:
  struct Found {
    std::shared_ptr<const SavedSlot> saved;  // null if none is of use
    uint64_t usable_tokens = 0;
  };

  explicit RamCache(uint64_t max_bytes) : max_bytes_(max_bytes) {}

  bool is_on() const { return max_bytes_ > 0; }
  uint64_t bytes() const;

  // Drops the earlier turns of its conversation, and then the files that were used longest ago.
  void add(SavedSlot saved);
  Found find(const Query& query, const Examined& cache) const;
  void note_use(const std::shared_ptr<const SavedSlot>& saved);

 private:
  const uint64_t max_bytes_;
  mutable std::mutex mutex_;
  std::list<std::shared_ptr<const SavedSlot>> saved_;  // the latest last
  uint64_t bytes_ = 0;
};

}  // namespace statecache::proxy
