// The extents that hold a prompt's rows, in order. Plain values, which keep no file on the disk.
#pragma once

#include <algorithm>
#include <span>

#include "store/index/extent.h"

namespace statecache::store {

// An extent, and the tokens for which it is the one to read.
struct FileRange {
  ExtentPtr extent;
  Range tokens;
  uint32_t first_node = 0;  // for rows: the one with the first of those tokens

  // For rows: the node with the token at that position.
  NodeRef node_at(uint64_t position) const {
    return {extent, extent->is_batch() ? first_node : extent->node_at(position)};
  }
  NodeRef last_node() const { return node_at(tokens.end - 1); }
};

struct PathStep : FileRange {
  Attachments snapshot;  // as they were when the step was taken

  std::span<const ExtentPtr> attachments() const {
    return snapshot ? std::span<const ExtentPtr>(*snapshot) : std::span<const ExtentPtr>();
  }
};

struct Path {
  std::vector<PathStep> steps;

  bool empty() const { return steps.empty(); }
  // The length of the prefix that it holds.
  uint64_t reach() const { return steps.empty() ? 0 : steps.back().tokens.end; }
  // The step that holds the token at that position, which is below reach().
  const PathStep& step_of(uint64_t position) const {
    return *std::ranges::upper_bound(steps, position, {},
                                     [](const PathStep& step) { return step.tokens.end; });
  }
  NodeRef node_at(uint64_t position) const { return step_of(position).node_at(position); }
  // Zeros if it is empty.
  Digest last_key() const { return steps.empty() ? Digest{} : steps.back().last_node().key(); }

  bool has_lost_an_extent() const {
    return std::ranges::any_of(steps, [](const PathStep& step) { return step.extent->refs.is_removed(); });
  }
};

}  // namespace statecache::store
