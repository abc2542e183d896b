// Prefixes that an operator keeps from eviction and expiry. Thread-safe.
#pragma once

#include <map>

#include "store/core.h"

namespace statecache::store {

constexpr size_t kMaxPins = 4096;

class Pins {
 public:
  explicit Pins(Core& core) : core_(core) {}
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  ~Pins();

  // Once the tree is whole, and before anything is evicted.
  Status load();

  // Pins the longest hit of up to `max_tokens` that ends in that node or above it. Pinning it again sets the
  // expiry anew.
  Result<PinRecord> add(const Digest& node, uint64_t max_tokens,
                        std::optional<std::chrono::milliseconds> life);
  // Removes the pins that were made through that node, and returns their count.
  Result<size_t> remove(const Digest& node);
  // Removes those that have expired or lost a file.
  Status sweep();

  // For the holder of the tree's lock.
  std::vector<PinRecord> records() const;
  std::vector<PinRecord> records_of(const Digest& node) const;
  size_t size() const { return pins_.size(); }

 private:
  struct Pin {
    PinRecord record;
    std::vector<Entry*> held;
  };
  using Key = std::pair<Digest, uint64_t>;  // the node and the length

  Result<Pin> hold(PinRecord record);
  void release(const Pin& pin);
  template <class Predicate>
  size_t release_if(const Predicate& predicate);
  Status save();

  Core& core_;
  std::mutex change_mutex_;  // taken before the tree's lock, and held until a change is saved
  std::map<Key, Pin> pins_;  // under the tree's lock
  bool unsaved_ = false;
};

}  // namespace statecache::store
