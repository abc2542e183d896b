// How leases, pins and puts keep files on the disk, without a word to the committer.
#pragma once

#include "store/index/extent.h"
#include "store/space/space_budget.h"

namespace statecache::store {

// Keeps the budget's count of held bytes, and tells the committer when an extent that it waits for is free.
// Thread-safe.
class RefTracker {
 public:
  RefTracker(SpaceBudget& budget, util::Event& committer) : budget_(budget), committer_(committer) {}

  // For the committer: those that were removed or due for eviction while they were in use.
  std::vector<ExtentPtr> take_released() { return released_.exchange({}); }

 private:
  friend class ExtentRefs;

  SpaceBudget& budget_;
  util::Event& committer_;
  util::Guarded<std::vector<ExtentPtr>> released_;
};

// Its extents aren't evicted, and their files stay even if they are removed. For one thread at a time. Its
// destructor takes locks, so it must not run under one.
class ExtentRefs {
 public:
  explicit ExtentRefs(RefTracker& tracker) : tracker_(&tracker) {}
  ExtentRefs(ExtentRefs&&) = default;
  ExtentRefs& operator=(ExtentRefs&& other) noexcept;
  ~ExtentRefs() { release_last(extents_.size()); }

  // Takes each `item.extent` in order. False once it meets one that has been removed.
  template <class Items>
  bool add_all(const Items& items) {
    extents_.reserve(extents_.size() + std::size(items));
    HeldBytes held(tracker_->budget_);
    return std::ranges::all_of(items, [&](const auto& item) { return add(item.extent, held); });
  }
  bool add(const ExtentPtr& extent) {
    HeldBytes held(tracker_->budget_);
    return add(extent, held);
  }
  void release_last(size_t count);

  const std::vector<ExtentPtr>& extents() const { return extents_; }

 private:
  // Sums up changes, so that the budget's lock is taken once for a run of extents in one namespace.
  class HeldBytes {
   public:
    explicit HeldBytes(SpaceBudget& budget) : budget_(budget) {}
    ~HeldBytes() { flush(); }
    void add(const Extent& extent, int64_t sign);

   private:
    void flush();

    SpaceBudget& budget_;
    const ModelTree* model_ = nullptr;
    int64_t change_ = 0;
  };

  bool add(const ExtentPtr& extent, HeldBytes& held);

  RefTracker* tracker_;
  std::vector<ExtentPtr> extents_;
};

}  // namespace statecache::store
