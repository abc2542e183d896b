// Works out which files a put needs, from what it offers and what is stored. Pure functions.
#pragma once

#include <span>
#include <vector>

#include "store/read/prefix_matcher.h"

namespace statecache::store {

// Tensors that share files: all append-only ones, those of one window size, or a checkpoint's.
struct TensorGroup {
  ExtentKind kind = ExtentKind::Rows;
  uint32_t window = 0;
  std::vector<uint32_t> tensors;  // ascending
  std::vector<uint32_t> omitted;
  std::vector<Range> blocks;  // the tokens that are missing, cut so that each range lies in one block
};

struct PutPlan {
  uint64_t reused_tokens = 0;
  std::vector<TensorGroup> groups;  // rows first
  std::vector<model::TensorRows> missing;
  std::vector<FileRange> reused;       // what the put builds on
  bool has_early_window_rows = false;  // more than its own hit needs
};

// The rows of a tensor that a block with those tokens holds.
Range rows_in_block(const TensorSpec& tensor, Range tokens);

// `path` is the prompt's. Every tensor's size at the prompt's length is known to be within its limit.
Result<PutPlan> plan_put(const Manifest& manifest, uint64_t tokens, const Path& path,
                         std::span<const model::Offer> offers);

// How many blocks of rows share a file of at most that size. A power of two, so that puts which cut their
// files at its multiples agree, also after a change of the settings.
uint32_t blocks_per_extent(const Manifest& manifest, uint64_t extent_bytes);

// An upper bound on the disk space of a prefix with that much payload.
uint64_t prefix_disk_bytes(const Manifest& manifest, uint64_t tokens, uint64_t stored_bytes);
// A length up to `tokens` whose prefix takes at most `bytes`, close to the greatest. With
// `all_window_rows`, windows count from the first token.
uint64_t fitting_tokens(const Manifest& manifest, uint64_t tokens, uint64_t bytes, bool all_window_rows);

}  // namespace statecache::store
