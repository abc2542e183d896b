#include "store/read/access.h"

#include <bit>
#include "util/checksum.h"

namespace statecache::store {
namespace {

// A checkpoint without rows is worth its bytes if it saves this many tokens.
constexpr uint64_t kTokensPerCheckpoint = 1024;

constexpr uint64_t kCellTokens = 64;

uint8_t discount_of(const Extent& checkpoint, uint64_t row_bytes) {
  const uint64_t ratio = std::min(checkpoint.file.bytes / std::max<uint64_t>(row_bytes, 1),
                                  kTokensPerCheckpoint / checkpoint.tokens.end);
  return std::min<uint8_t>(std::bit_width(ratio + 1) - 1, eviction::kMaxDiscountLog2);
}

// An extent takes the rank of the last node that the prompt has of it, and its attachments take the same.
Access access_of_path(const Manifest& manifest, const Path& path, uint64_t hit_tokens) {
  Access access{.path = path};
  uint64_t row_bytes = 0;
  bool has_attachments = false;
  for (const PathStep& step : path.steps) {
    const Extent& extent = *step.extent;
    for (uint32_t node = step.first_node, last = step.last_node().index; node <= last; ++node) {
      access.keys.push_back(short_key(extent.nodes[node].key));
    }
    access.uses.push_back({.extent = step.extent,
                           .key = static_cast<uint32_t>(access.keys.size() - 1),
                           .is_hit = step.tokens.begin < hit_tokens});
    row_bytes += extent.file.stored_bytes / extent.tokens.size() * step.tokens.clip({0, hit_tokens}).size();
    has_attachments |= !step.attachments().empty();
  }
  if (!has_attachments || hit_tokens == 0) {
    return access;
  }
  for (const FileRange& range : ranges_of(manifest, path, hit_tokens)) {
    const Extent& extent = *range.extent;
    if (extent.kind != ExtentKind::Rows) {
      const uint32_t key = access.uses[&path.step_of(range.tokens.end - 1) - path.steps.data()].key;
      access.uses.push_back(
          {range.extent, key,
           extent.kind == ExtentKind::Checkpoint ? discount_of(extent, row_bytes) : uint8_t{0}});
    }
  }
  return access;
}

// A short last block is seldom used again, which says nothing of the full ones in its extent.
void note_short_end(Access& access, const Manifest& manifest, uint64_t tokens) {
  access.ends_short = tokens % manifest.block_tokens() != 0;
  if (access.ends_short && access.path.reach() == tokens) {
    const PathStep& last = access.path.steps.back();
    access.uses[access.path.steps.size() - 1].key -= last.last_node().index > last.first_node ? 1 : 0;
  }
}

}  // namespace

Access access_of_lookup(const Candidate& candidate, uint64_t hit_tokens) {
  const KeyedPrompt& prompt = candidate.prompt;
  Access access = access_of_path(candidate.manifest, candidate.path, hit_tokens);
  access.stored = access.keys.size();
  note_short_end(access, candidate.manifest, prompt.length());
  for (uint64_t position = candidate.path.reach(); position < prompt.length();
       position = prompt.block_of(position).range().end) {
    access.keys.push_back(short_key(prompt.block_of(position).key_at(position + 1)));
  }
  access.namespace_name = candidate.scope.namespace_name;
  add_cells(access, candidate.manifest, prompt, true);
  return access;
}

Access access_of_put(const Manifest& manifest, const Path& path, uint64_t reused_tokens) {
  Access access = access_of_path(manifest, path, path.reach());
  note_short_end(access, manifest, path.reach());
  for (const PathStep& step : path.steps) {
    if (step.tokens.begin < reused_tokens) {
      access.stored += step.node_at(std::min(step.tokens.end, reused_tokens) - 1).index - step.first_node + 1;
    }
  }
  return access;
}

void add_cells(Access& access, const Manifest& manifest, const KeyedPrompt& prompt, bool are_asked) {
  std::vector<uint64_t> key_ends;
  for (const PathStep& step : access.path.steps) {
    for (uint32_t node = step.first_node, last = step.last_node().index; node <= last; ++node) {
      key_ends.push_back(std::min(step.extent->tokens_of(node).end, step.tokens.end));
    }
  }
  for (uint64_t end = access.path.reach(); key_ends.size() < access.keys.size();) {
    end = key_ends.emplace_back(prompt.block_of(end).range().end);
  }
  access.manifest = manifest;
  access.cells.reserve(prompt.length() / kCellTokens);
  uint32_t place = 0;
  for (const Block& block : prompt.blocks()) {
    // Prompts that have parted seldom have the same last tokens in a cell, so those will do for its key.
    uint64_t key = short_key(block.parent_key());
    const uint64_t full_end = block.range().begin + manifest.block_tokens();
    for (uint64_t begin = block.range().begin, end = 0; begin < full_end; begin = end) {
      end = std::min(begin + kCellTokens, full_end);
      if (end > block.range().end) {
        break;
      }
      key = util::checksum(std::as_bytes(block.tokens_in({std::max(begin + 4, end) - 4, end})), key);
      while (key_ends[place] < end) {
        ++place;
      }
      access.cells.push_back(
          {key, static_cast<uint32_t>(end - begin), place, are_asked, end <= access.path.reach()});
    }
  }
}

void add_keyed_block(Access& access, const Digest& node, const NodeRef& stored,
                     std::span<const ExtentPtr> attachments, bool is_asked) {
  const auto key = static_cast<uint32_t>(access.keys.size());
  access.keys.push_back(short_key(node));
  if (!stored) {
    return;
  }
  access.cells.push_back({short_key(node), static_cast<uint32_t>(stored.tokens().end), key, is_asked, true});
  if (!access.uses.empty() && access.uses.back().extent == stored.extent) {
    access.uses.pop_back();
  }
  access.uses.push_back({stored.extent, key});
  for (const ExtentPtr& attachment : attachments) {
    access.uses.push_back({attachment, key});
  }
}

}  // namespace statecache::store
