// What names a keyed block, for the store and the wire.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "manifest/limits.h"
#include "statecache/manifest.h"
#include "util/fail.h"

namespace statecache::model {

struct BlockName {
  std::string key;
  std::string parent;  // empty for none
  uint64_t tokens = 0;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(key, parent, tokens);
  }
};

// Whether keyed blocks can be put in one batch, and so share a file: only if they hold append-only rows
// alone.
inline bool can_batch_blocks(const Manifest& manifest) {
  return std::ranges::all_of(manifest.tensors(), [](const TensorSpec& tensor) {
    return tensor.role != Role::State && tensor.window == 0;
  });
}

inline Status validate_block_key(std::string_view key) {
  if (key.empty() || key.size() > kMaxBlockKeyBytes) {
    return util::invalid("a block's key has {} bytes, expected 1 to {}", key.size(), kMaxBlockKeyBytes);
  }
  return {};
}

inline Status validate_block(const BlockName& block, const Manifest& manifest) {
  if (block.tokens == 0 || block.tokens > manifest.block_tokens()) {
    return util::invalid("a keyed block has {} tokens, expected 1 to the manifest's block_tokens, {}",
                         block.tokens, manifest.block_tokens());
  }
  if (block.tokens * manifest.batch() > kMaxPromptTokens) {
    return util::invalid("a keyed block has {} tokens over its batch; the limit is {}",
                         block.tokens * manifest.batch(), kMaxPromptTokens);
  }
  if (block.parent.size() > kMaxBlockKeyBytes) {
    return util::invalid("a block's parent has {} bytes; the limit is {}", block.parent.size(),
                         kMaxBlockKeyBytes);
  }
  return validate_block_key(block.key);
}

}  // namespace statecache::model
