#include "store/space/extent_refs.h"

namespace statecache::store {

void ExtentRefs::HeldBytes::add(const Extent& extent, int64_t sign) {
  if (extent.model.get() != model_) {
    flush();
    model_ = extent.model.get();
  }
  change_ += sign * static_cast<int64_t>(extent.disk_bytes());
}

void ExtentRefs::HeldBytes::flush() {
  if (change_ != 0) {
    budget_.adjust_held(model_->scope.namespace_name, std::exchange(change_, 0));
  }
}

ExtentRefs& ExtentRefs::operator=(ExtentRefs&& other) noexcept {
  std::swap(tracker_, other.tracker_);
  std::swap(extents_, other.extents_);
  return *this;
}

bool ExtentRefs::add(const ExtentPtr& extent, HeldBytes& held) {
  const RefState::Taken taken = extent->refs.take();
  if (taken == RefState::Taken::Refused) {
    return false;
  }
  if (taken == RefState::Taken::First) {
    held.add(*extent, 1);
  }
  extents_.push_back(extent);
  return true;
}

void ExtentRefs::release_last(size_t count) {
  std::vector<ExtentPtr> awaited;
  {
    HeldBytes held(tracker_->budget_);
    for (const ExtentPtr& extent : std::span(extents_).last(count)) {
      const RefState::Released released = extent->refs.release();
      if (released != RefState::Released::Others) {
        held.add(*extent, -1);
      }
      if (released == RefState::Released::LastAndAwaited) {
        awaited.push_back(extent);
      }
    }
  }
  extents_.resize(extents_.size() - count);
  if (!awaited.empty()) {
    tracker_->released_.with([&](auto& all) { all.insert(all.end(), awaited.begin(), awaited.end()); });
    tracker_->committer_.signal();
  }
}

}  // namespace statecache::store
