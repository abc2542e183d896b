// How the store's space is divided among the namespaces in the settings. Each has its reserved share to
// itself, whether it fills it or not, and they compete for the common space that is left.
// For the holder of the tree's lock, and for no longer than that.
#pragma once

#include "store/core.h"

namespace statecache::store {

constexpr uint64_t minus(uint64_t a, uint64_t b) {
  return a - std::min(a, b);
}

class Tenancy {
 public:
  // `space_bytes` is what block files may take. If the reserved shares exceed it, they shrink alike.
  Tenancy(Core& core, uint64_t space_bytes);

  // What the namespace could take if nothing else were stored.
  uint64_t largest_bytes(std::string_view name) const;
  // What it can add for certain by evicting.
  uint64_t room_bytes(std::string_view name) const;
  // No more than that, and too coarse to follow other namespaces' work by.
  uint64_t disclosed_room_bytes(std::string_view name) const;

  // Whether adding that much would take it over its quota.
  bool exceeds_quota(std::string_view name, uint64_t bytes) const;
  // Whether adding that much would take more of the common space than there is.
  bool exceeds_common(std::string_view name, uint64_t bytes) const;
  bool is_common_overfull() const { return common_taken(&Account::used_bytes) > common_bytes_; }

  Entry* own_victim(std::string_view name) const;
  // The next to go of those that leave their namespace its share, counting what `name` is about to add.
  Entry* common_victim(std::string_view name, uint64_t bytes) const;

 private:
  using Measure = uint64_t (Account::*)() const;

  Account account_of(std::string_view name) const { return core_.tree.accounts().of(name); }
  uint64_t quota_of(std::string_view name) const;
  uint64_t share_of(std::string_view name) const;
  uint64_t common_taken(Measure measure) const;
  uint64_t room_bytes(std::string_view name, uint64_t step_bytes) const;

  Core& core_;
  uint64_t space_bytes_;
  uint64_t all_reserved_bytes_ = 0;
  uint64_t common_bytes_ = 0;
};

// Whether a namespace that has `own` of something may have no more, while all have `total`. Each keeps an
// equal part of the limit however much the others took first, so the total stays below twice the limit.
bool is_at_limit(const Settings& settings, uint64_t own, uint64_t total, uint64_t limit);

}  // namespace statecache::store
