// What a feed says about one block. Plain values.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "statecache/manifest.h"
#include "statecache/prompt.h"

namespace statecache {

// A manifest's tensor of this name describes its blocks to a feed's readers. It must hold append-only rows,
// stored exact, and a feed leaves out one of more than kMaxNoteBytes a block.
constexpr std::string_view kNoteTensor = "statecache.note";
constexpr uint64_t kMaxNoteBytes = 256 << 10;

enum class ChangeKind : uint8_t {
  Reset,    // forget every block: a snapshot follows
  Stored,   // it comes after its parent, and replaces any block with its id
  Removed,  // only `part` and `id` are set; it may name a block that the reader was never told of
};

// A block is a keyed block, or those tokens of a prompt that one put added within one `block_tokens`.
struct Change {
  ChangeKind kind = ChangeKind::Reset;
  uint32_t part = 0;  // which of the feed's manifests
  Digest id{};
  Digest parent{};  // the block with the token before its first, or a keyed block's parent; zeros for none
  uint64_t begin_token = 0;  // 0 for a keyed block
  uint64_t end_token = 0;
  // Only for a prompt with the feed's salt: position after position, each with its whole batch.
  std::vector<uint32_t> token_ids;
  std::vector<MediaMark> marks;  // those that start among them
  std::string note;              // its rows of kNoteTensor
};

}  // namespace statecache
