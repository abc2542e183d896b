// Works out which files a put needs, from what it offers and what is stored. For the holder of the tree's
// lock.
#pragma once

#include <span>
#include <vector>

#include "store/matcher.h"

namespace statecache::store {

// Tensors that share files: all append-only ones, those of one window size, or a checkpoint's.
struct FileGroup {
  EntryKind kind = EntryKind::Rows;
  uint32_t window = 0;
  std::vector<uint32_t> tensors;  // ascending
  std::vector<uint32_t> omitted;
  std::vector<Range> files;  // each one's tokens, in order
};

struct PutPlan {
  uint64_t reused_tokens = 0;
  std::vector<FileGroup> groups;  // rows first
  std::vector<model::TensorRows> missing;
  std::vector<Entry*> reused;          // what the put builds on
  Digest keyed_parent{};               // the node of a keyed block's parent; zeros for none
  bool has_early_window_rows = false;  // more than its own hit needs
};

// The rows of a tensor that a file with those tokens holds.
Range rows_in_file(const TensorSpec& tensor, Range tokens);

// `path` is the prompt's. Every tensor's size at the prompt's length is known to be within its limit.
Result<PutPlan> plan_put(const Manifest& manifest, uint64_t tokens, const Path& path,
                         std::span<const model::Offer> offers);

}  // namespace statecache::store
