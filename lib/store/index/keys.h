// The keys of prefixes: a SHA-256 chain through a prompt's blocks. docs/store-format.md specifies it.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "manifest/geometry.h"
#include "statecache/manifest.h"
#include "statecache/prompt.h"

namespace statecache::store {

using model::Range;

// One namespace's state under one manifest.
struct ModelNamespace {
  std::string namespace_name;
  Digest manifest{};

  auto operator<=>(const ModelNamespace&) const = default;
  template <class Archive>
  void serialize(Archive& archive) {
    archive(namespace_name, manifest);
  }
};

// For hash tables: any part of a SHA-256 value is as good as a hash of it.
inline uint64_t short_key(const Digest& key) {
  uint64_t value = 0;
  std::memcpy(&value, key.data(), sizeof value);
  return value;
}

// Nothing unless it is 64 hex digits.
std::optional<Digest> parse_digest(std::string_view digits);

// Consecutive positions of a prompt.
struct TokenSpan {
  std::vector<uint32_t> tokens;  // position after position, each with its whole batch
  std::vector<MediaMark> marks;  // those that start in the span

  template <class Archive>
  void serialize(Archive& archive) {
    archive(tokens, marks);
  }
};

// A prompt's tokens within one block, from the block's start. It borrows them.
class Block {
 public:
  Block(const Digest& parent_key, uint64_t begin, uint32_t batch, std::span<const uint32_t> tokens,
        std::span<const MediaMark> marks);

  Range range() const { return range_; }
  uint32_t batch() const { return batch_; }
  const Digest& parent_key() const { return parent_key_; }

  // The key of the prefix of that length, which lies in [begin, end].
  Digest key_at(uint64_t length) const;
  std::span<const uint32_t> tokens_in(Range tokens) const;
  TokenSpan span(Range tokens) const;
  // Where this block parts from a span that starts at `begin`, or where either ends.
  uint64_t follow(const TokenSpan& other, uint64_t begin) const;

 private:
  Digest hash_to(uint64_t length) const;

  Digest parent_key_;
  Range range_;
  uint32_t batch_;
  std::span<const uint32_t> tokens_;
  std::span<const MediaMark> marks_;
  Digest end_key_;
};

// Of consecutive blocks, the one that holds the token at that position.
const Block& block_at(std::span<const Block> blocks, uint64_t position);

// A keyed block is stored as a prompt of zeros, in a chain of its own that starts from its key.
enum class KeyKind : uint8_t { Prefix, Block };
Digest root_key(KeyKind kind, const ModelNamespace& scope, std::string_view salt);
// Marks the state that was put with that user's salt, in any namespace and under any manifest. 0 for none.
uint64_t salt_tag_of(std::string_view salt);
// The same mark, for one namespace alone.
uint64_t salt_tag_in(std::string_view namespace_name, uint64_t salt_tag);
Prompt prompt_of_block(std::string key, uint64_t tokens);
// The key of its one node, whatever its length.
Digest node_of_block(const ModelNamespace& scope, const Manifest& manifest, const std::string& key);

// A valid prompt, cut into blocks and hashed. It borrows the prompt, which must outlive it.
class KeyedPrompt {
 public:
  KeyedPrompt(const ModelNamespace& scope, const Manifest& manifest, const Prompt& prompt,
              KeyKind kind = KeyKind::Prefix);
  KeyedPrompt(KeyedPrompt&&) = default;
  KeyedPrompt& operator=(KeyedPrompt&&) = default;

  const std::vector<Block>& blocks() const { return blocks_; }
  const Block& block_of(uint64_t position) const { return blocks_[position / block_tokens_]; }
  uint64_t length() const { return blocks_.empty() ? 0 : blocks_.back().range().end; }

 private:
  uint32_t block_tokens_;
  std::vector<uint32_t> interleaved_;  // only for a batch above 1
  std::vector<Block> blocks_;
};

}  // namespace statecache::store
