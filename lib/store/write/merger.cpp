#include "store/write/merger.h"

#include "store/write/put_plan.h"

namespace statecache::store {
namespace {

// From about this size on, a segment's bytes cost more to read than the segment itself.
constexpr uint64_t kSmallSegmentBytes = 64 << 10;
// A run that later turns can still join waits for more, so that a byte is copied about twice in all.
constexpr size_t kMinOpenRun = 16;
constexpr size_t kMinClosedRun = 4;
constexpr size_t kMaxQueuedRuns = 256;

class RunFinder {
 public:
  RunFinder(const Manifest& manifest, uint64_t extent_bytes, uint64_t block_bytes)
      : block_tokens_(manifest.block_tokens()),
        tensors_(manifest.tensors().size()),
        extent_bytes_(extent_bytes),
        block_bytes_(block_bytes),
        max_blocks_(blocks_per_extent(manifest, extent_bytes)) {}

  void add(const FileRange& range) {
    const Extent& extent = *range.extent;
    // What expires by its own put's wish must not keep an earlier turn alive, nor go with one.
    const bool is_small = extent.terms.time_to_live_ms == 0 &&
                          extent.file.stored_bytes / tensors_ < kSmallSegmentBytes &&
                          (fits_in_a_block(extent.tokens) || extent.file.bytes <= extent_bytes_ / 4);
    const bool is_whole = range.tokens == extent.tokens;
    if (!run_.empty() &&
        (!is_small || !has_room_for(extent) || extent.writer != run_.back()->writer ||
         extent.terms != run_.back()->terms || extent.is_in_memory() != run_.back()->is_in_memory())) {
      close(kMinClosedRun);
    }
    if (is_small && is_whole) {
      run_.push_back(range.extent);
      bytes_ += extent.file.bytes;
      nodes_ += extent.nodes.size();
    } else {
      end();
    }
  }

  // The result of an earlier merge is copied again only once as much has come after it.
  void end() {
    auto first = run_.begin();
    for (; first != run_.end() && 2 * (*first)->file.bytes > bytes_; ++first) {
      bytes_ -= (*first)->file.bytes;
    }
    run_.erase(run_.begin(), first);
    close(kMinOpenRun);
  }

  std::vector<std::vector<ExtentPtr>> runs;

 private:
  bool fits_in_a_block(Range tokens) const {
    return tokens.begin / block_tokens_ == (tokens.end - 1) / block_tokens_;
  }

  bool has_room_for(const Extent& extent) const {
    const Range tokens{run_.front()->tokens.begin, extent.tokens.end};
    const uint64_t blocks = (tokens.end - 1) / block_tokens_ - tokens.begin / block_tokens_ + 1;
    return nodes_ + extent.nodes.size() <= kMaxExtentNodes && blocks <= max_blocks_ &&
           bytes_ + extent.file.bytes <=
               (blocks == 1 ? std::max(block_bytes_, extent_bytes_) : extent_bytes_);
  }

  void close(size_t min_extents) {
    if (run_.size() >= min_extents) {
      runs.push_back(run_);
    }
    run_.clear();
    bytes_ = nodes_ = 0;
  }

  const uint64_t block_tokens_;
  const uint64_t tensors_;
  const uint64_t extent_bytes_;
  const uint64_t block_bytes_;
  const uint64_t max_blocks_;
  std::vector<ExtentPtr> run_;
  uint64_t bytes_ = 0;
  uint64_t nodes_ = 0;
};

}  // namespace

std::vector<std::vector<ExtentPtr>> choose_merges(const LeasePart& hit, uint64_t extent_bytes,
                                                  uint64_t block_bytes) {
  RunFinder finder(hit.manifest, extent_bytes, block_bytes);
  for (const FileRange& range : hit.ranges) {
    if (range.extent->kind == ExtentKind::Rows) {
      finder.add(range);
    }
  }
  finder.end();
  return std::move(finder.runs);
}

void Merger::consider(const Lease& lease) {
  for (const LeasePart& part : lease.parts) {
    if (part.ranges.size() < kMinClosedRun || loader_.is_loading()) {
      continue;
    }
    const auto settings = settings_.get();
    const uint64_t limit = extent_bytes(*settings, part.ranges.front().extent->model->scope.namespace_name);
    // A copy needs its own room beside the originals, and is made in memory.
    const uint64_t block_limit = std::min(settings->capacity_bytes / 64, 2 * kMaxExtentBytes);
    for (std::vector<ExtentPtr>& run : choose_merges(part, limit, block_limit)) {
      if (queued_.with([&](auto& queued) {
            return queued.size() < kMaxQueuedRuns && queued.insert(run.front().get()).second;
          })) {
        thread_.post([this, run = std::move(run)] {
          merge(run);
          queued_.with([&](auto& queued) { queued.erase(run.front().get()); });
        });
      }
    }
  }
}

void Merger::merge(const std::vector<ExtentPtr>& extents) {
  std::vector<NodeRef> nodes;
  for (const ExtentPtr& extent : extents) {
    if (is_stopping_ || extent->refs.is_removed()) {
      return;
    }
    for (uint32_t node = 0; node < extent->nodes.size(); ++node) {
      nodes.push_back({extent, node});
    }
  }
  if (const auto merged = copier_.replace_with_copy(nodes)) {
    counters_.add(&Counters::merged_files, extents.size());
  } else {
    log::debug("a merge was given up: {}", merged.error().message);
  }
}

}  // namespace statecache::store
