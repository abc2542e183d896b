// Decides how long a hit is, and which entries supply it. For the holder of the tree's lock.
#pragma once

#include <span>
#include <vector>

#include "store/prefix_tree.h"

namespace statecache::store {

// An entry, and the tokens for which it is the one to read.
struct Share {
  Entry* entry = nullptr;
  Range tokens;
};

// The distinct window sizes of a manifest's tensors.
std::vector<uint32_t> window_sizes(const Manifest& manifest);

// The tokens whose window rows a hit of that length needs.
inline Range window_of(uint32_t window, uint64_t tokens) {
  return {tokens - std::min<uint64_t>(tokens, window - 1), tokens};
}

// The rows of one window size along the path, within `tokens`: in order, without overlap.
std::vector<Share> window_shares(const Path& path, uint32_t window, Range tokens);

// The parts of `tokens` that those shares leave out.
std::vector<Range> gaps_in(std::span<const Share> shares, Range tokens);

// `length` is in [1, path.reach()].
Entry* checkpoint_at(const Path& path, uint64_t length);

// What is stored of the prefix of that length: its nodes, its last window rows and its checkpoint.
std::vector<Share> shares_of(const Manifest& manifest, const Path& path, uint64_t length);

// The longest prefix of up to `max_tokens` that the path can supply, whatever its marks.
uint64_t longest_hit(const Manifest& manifest, const Path& path, uint64_t max_tokens);

// One manifest of a lookup.
struct Candidate {
  ModelNamespace scope;
  Manifest manifest;
  KeyedPrompt prompt;
  Path path;
};

// The longest hit that suits every candidate, whose paths are walked already.
Match best_match(PrefixTree& tree, std::span<const Candidate> candidates, const Prompt& prompt,
                 uint64_t max_tokens, uint32_t align);

}  // namespace statecache::store
