// Decides how far a prompt is stored, how long its hit is, and which files supply that. These functions own
// nothing, so any thread may call them.
//
// Matching has two parts. The walk follows the prompt through the extents of rows. It finds each by the hash
// of the prefix that ends with the next token, and compares one more hash to learn that the prompt follows
// all of it. Where that fails, a binary search over the extent's nodes finds the one in which the prompt
// parts, and only that node's tokens are read, from the file's footer.
//
// Rows can be cut at any token, but a hit also needs every sliding window whole, and a checkpoint at exactly
// its length. Each of those rules maps a length to the greatest one below it that passes. The second part
// applies them all in turn, starting from the walk's reach, until the length no longer falls.
#pragma once

#include "store/index/path.h"
#include "store/index/removal_history.h"
#include "store/read/extent_source.h"

namespace statecache::store {

// Goes on along consecutive blocks, from their start or from the path's reach within them. After a failure
// the path is right as far as it goes, but the store may have more.
Status walk(ExtentSource& source, std::span<const Block> blocks, Path& path);

// The distinct window sizes of a manifest's tensors.
std::vector<uint32_t> window_sizes(const Manifest& manifest);

// The tokens whose window rows a hit of that length needs.
inline Range window_of(uint32_t window, uint64_t tokens) {
  return {tokens - std::min<uint64_t>(tokens, window - 1), tokens};
}

// The rows of one window size along the path, within `tokens`: in order, without overlap.
std::vector<FileRange> window_ranges(const Path& path, uint32_t window, Range tokens);

// The parts of `tokens` that those ranges leave out.
std::vector<Range> gaps_in(std::span<const FileRange> ranges, Range tokens);
// Whether the path has that window's rows for every one of the tokens.
bool has_window_rows(const Path& path, uint32_t window, Range tokens);

// Null for none. `length` is in [1, path.reach()].
ExtentPtr checkpoint_at(const Path& path, uint64_t length);

// What is stored of the prefix of that length: its rows, its last window rows and its checkpoint.
std::vector<FileRange> ranges_of(const Manifest& manifest, const Path& path, uint64_t length);

// The longest prefix of up to `max_tokens` that the path can supply, whatever its marks.
uint64_t longest_hit(const Manifest& manifest, const Path& path, uint64_t max_tokens);

// One manifest of a lookup.
struct Candidate {
  ModelNamespace scope;
  Manifest manifest;
  KeyedPrompt prompt;
  Path path;
};

// The longest hit that suits every candidate, whose paths are walked already. The map and the history only
// tell why it is no longer.
Match best_match(std::span<const Candidate> candidates, const Prompt& prompt, uint64_t max_tokens,
                 uint32_t align, const ExtentMap& map, const RemovalHistory& history);

// Why the store lacks that node.
StopReason why_absent(const Digest& node, const ModelNamespace& scope, const ExtentMap& map,
                      const RemovalHistory& history);

}  // namespace statecache::store
