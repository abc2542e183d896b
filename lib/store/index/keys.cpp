#include "store/index/keys.h"

#include <algorithm>
#include <charconv>

#include "util/checksum.h"
#include "util/sha256.h"

namespace statecache::store {
namespace {

util::Sha256& hasher() {
  thread_local util::Sha256 sha;
  return sha;
}

std::span<const MediaMark> marks_starting_in(std::span<const MediaMark> marks, Range tokens) {
  return {std::ranges::lower_bound(marks, tokens.begin, {}, &MediaMark::position),
          std::ranges::lower_bound(marks, tokens.end, {}, &MediaMark::position)};
}

}  // namespace

std::optional<Digest> parse_digest(std::string_view digits) {
  Digest digest{};
  if (digits.size() != 2 * digest.size()) {
    return std::nullopt;
  }
  for (size_t i = 0; i < digest.size(); ++i) {
    const char* pair = digits.data() + 2 * i;
    if (std::from_chars(pair, pair + 2, digest[i], 16).ptr != pair + 2) {
      return std::nullopt;
    }
  }
  return digest;
}

Block::Block(const Digest& parent_key, uint64_t begin, uint32_t batch, std::span<const uint32_t> tokens,
             std::span<const MediaMark> marks)
    : parent_key_(parent_key),
      range_{begin, begin + tokens.size() / batch},
      batch_(batch),
      tokens_(tokens),
      marks_(marks_starting_in(marks, range_)),
      end_key_(hash_to(range_.end)) {}

Digest Block::key_at(uint64_t length) const {
  return length == range_.begin ? parent_key_ : length == range_.end ? end_key_ : hash_to(length);
}

Digest Block::hash_to(uint64_t length) const {
  const Range head{range_.begin, length};
  const auto marks = marks_starting_in(marks_, head);
  util::Sha256& sha = hasher();
  sha.raw(std::as_bytes(std::span(parent_key_))).field(std::as_bytes(tokens_in(head))).number(marks.size());
  for (const MediaMark& mark : marks) {
    sha.number(mark.position).number(mark.length).field(mark.digest);
  }
  return sha.finish();
}

std::span<const uint32_t> Block::tokens_in(Range tokens) const {
  return tokens_.subspan((tokens.begin - range_.begin) * batch_, tokens.size() * batch_);
}

TokenSpan Block::span(Range tokens) const {
  const auto ids = tokens_in(tokens);
  const auto marks = marks_starting_in(marks_, tokens);
  return {{ids.begin(), ids.end()}, {marks.begin(), marks.end()}};
}

uint64_t Block::follow(const TokenSpan& other, uint64_t begin) const {
  const Range rest{begin, range_.end};
  const auto tokens = tokens_in(rest);
  uint64_t end = begin + (std::ranges::mismatch(tokens, other.tokens).in1 - tokens.begin()) / batch_;
  const auto marks = marks_starting_in(marks_, rest);
  const auto [ours, theirs] = std::ranges::mismatch(marks, other.marks);
  if (ours != marks.end()) {
    end = std::min(end, ours->position);
  }
  if (theirs != other.marks.end()) {
    end = std::min(end, theirs->position);
  }
  return end;
}

const Block& block_at(std::span<const Block> blocks, uint64_t position) {
  return *std::ranges::upper_bound(blocks, position, {},
                                   [](const Block& block) { return block.range().end; });
}

Digest root_key(KeyKind kind, const ModelNamespace& scope, std::string_view salt) {
  return hasher()
      .field(kind == KeyKind::Prefix ? "prefix" : "block")
      .field(scope.namespace_name)
      .field(std::as_bytes(std::span(scope.manifest)))
      .field(salt)
      .finish();
}

uint64_t salt_tag_of(std::string_view salt) {
  return salt.empty() ? 0 : std::max<uint64_t>(short_key(hasher().field("salt").field(salt).finish()), 1);
}

uint64_t salt_tag_in(std::string_view namespace_name, uint64_t salt_tag) {
  return util::checksum(util::as_bytes(namespace_name), salt_tag);
}

Prompt prompt_of_block(std::string key, uint64_t tokens) {
  Prompt prompt{std::vector<uint32_t>(tokens)};
  prompt.salt = std::move(key);
  return prompt;
}

Digest node_of_block(const ModelNamespace& scope, const Manifest& manifest, const std::string& key) {
  const std::vector<uint32_t> zeros(manifest.batch());
  return Block(root_key(KeyKind::Block, scope, key), 0, manifest.batch(), zeros, {}).key_at(1);
}

KeyedPrompt::KeyedPrompt(const ModelNamespace& scope, const Manifest& manifest, const Prompt& prompt,
                         KeyKind kind)
    : block_tokens_(manifest.block_tokens()) {
  const uint64_t length = prompt.length();
  const uint32_t batch = manifest.batch();
  if (length == 0) {
    return;
  }
  std::span<const uint32_t> tokens = prompt.tokens.front();
  if (batch > 1) {
    interleaved_.resize(length * batch);
    for (uint32_t sequence = 0; sequence < batch; ++sequence) {
      const auto& source = prompt.tokens[sequence % prompt.tokens.size()];
      for (uint64_t position = 0; position < length; ++position) {
        interleaved_[position * batch + sequence] = source[position];
      }
    }
    tokens = interleaved_;
  }
  Digest key = root_key(kind, scope, prompt.salt);
  blocks_.reserve((length + block_tokens_ - 1) / block_tokens_);
  for (uint64_t begin = 0; begin < length; begin += block_tokens_) {
    const uint64_t count = std::min<uint64_t>(block_tokens_, length - begin);
    key = blocks_.emplace_back(key, begin, batch, tokens.subspan(begin * batch, count * batch), prompt.marks)
              .key_at(begin + count);
  }
}

}  // namespace statecache::store
