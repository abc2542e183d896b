#include "store/rating.h"

#include <bit>

namespace statecache::store {
namespace {

using eviction::EvictionRank;

constexpr uint8_t kMaxHalvings = 3;
// A checkpoint without rows is worth its bytes if it saves this many tokens.
constexpr uint64_t kTokensPerCheckpoint = 1024;

std::vector<uint64_t> keys_of(const Path& path) {
  std::vector<uint64_t> keys;
  keys.reserve(path.steps.size() + 1);
  for (const PathStep& step : path.steps) {
    keys.push_back(short_key(step.node->node));
  }
  return keys;
}

uint8_t halvings_of(const Entry& checkpoint, uint64_t row_bytes) {
  const uint64_t ratio = std::min(checkpoint.file.bytes / std::max<uint64_t>(row_bytes, 1),
                                  kTokensPerCheckpoint / checkpoint.tokens.end);
  return std::min<uint8_t>(std::bit_width(ratio + 1) - 1, kMaxHalvings);
}

// The windows and the checkpoint of the prefix of that length share the standing of their nodes.
void rate_path(PrefixTree& tree, const Manifest& manifest, const Path& path,
               std::span<const EvictionRank> standings, uint64_t tokens) {
  uint64_t row_bytes = 0;
  bool has_attachments = false;
  for (size_t i = 0; i < path.steps.size(); ++i) {
    Entry& node = *path.steps[i].node;
    tree.rate(node, standings[i]);
    row_bytes += node.tokens.begin < tokens ? node.file.stored_bytes : 0;
    has_attachments |= !node.attachments.empty();
  }
  if (!has_attachments || tokens == 0) {
    return;
  }
  for (const auto& [entry, part] : shares_of(manifest, path, tokens)) {
    if (entry->kind != EntryKind::Rows) {
      EvictionRank standing = entry->parent->usage.standing;
      standing.discount_log2 = entry->kind == EntryKind::Checkpoint ? halvings_of(*entry, row_bytes) : 0;
      tree.rate(*entry, standing);
    }
  }
}

// A conversation that has resumed from a checkpoint and saved a later one seldom comes back to the earlier
// ones. Those at a fork, or that several have resumed from, are another matter.
void discount_passed_checkpoints(PrefixTree& tree, const Path& path) {
  bool has_resumed = false;
  for (size_t i = path.steps.size() - 1; i-- > 0;) {
    Entry& node = *path.steps[i].node;
    const bool is_fork =
        path.steps[i].reach < node.tokens.end || &node.branches.front() != &node.branches.back();
    for (Entry& entry : node.attachments) {
      if (entry.kind != EntryKind::Checkpoint || entry.tokens.end > path.steps[i].reach) {
        continue;
      }
      has_resumed |= entry.usage.uses > 1;
      if (has_resumed && !is_fork && entry.usage.uses <= 2 &&
          entry.usage.standing.discount_log2 < kMaxHalvings) {
        tree.rate(entry, {entry.usage.standing.tick, entry.usage.standing.access_class, kMaxHalvings});
      }
    }
  }
}

}  // namespace

void fit_history(Core& core) {
  // It is saved beside the index, so a small store gets a small one.
  const uint64_t least =
      std::min<uint64_t>(core.settings.capacity_bytes >> 14, eviction::ReuseTracker::kUsualHistory);
  core.tree.demand().fit(core.tree.totals().blocks, least);
}

void rate_lookup(Core& core, const Candidate& candidate, uint64_t hit_tokens) {
  const Path& path = candidate.path;
  const KeyedPrompt& prompt = candidate.prompt;
  std::vector<uint64_t> keys = keys_of(path);
  for (uint64_t position = path.reach(); position < prompt.length();
       position = prompt.block_of(position).range().end) {
    keys.push_back(short_key(prompt.block_of(position).key_at(position + 1)));
  }
  const bool ends_short = prompt.length() % candidate.manifest.block_tokens() != 0;
  rate_path(core.tree, candidate.manifest, path,
            core.tree.demand().note_lookup({keys, path.steps.size(), ends_short}), hit_tokens);
}

void rate_block_lookup(Core& core, std::span<const Digest> nodes) {
  std::vector<uint64_t> keys;
  std::ranges::transform(nodes, std::back_inserter(keys), short_key);
  const auto lacking =
      std::ranges::find(nodes, nullptr, [&](const Digest& node) { return core.tree.find(node); });
  const auto standings = core.tree.demand().note_lookup({keys, static_cast<size_t>(lacking - nodes.begin())});
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (Entry* node = core.tree.find(nodes[i])) {
      core.tree.rate(*node, standings[i]);
      for (Entry& attachment : node->attachments) {
        core.tree.rate(attachment, standings[i]);
      }
    }
  }
}

void rate_put(Core& core, const Manifest& manifest, const Path& path, uint64_t reused_tokens) {
  fit_history(core);
  const std::vector<uint64_t> keys = keys_of(path);
  const size_t stored =
      std::ranges::upper_bound(path.steps, reused_tokens, {}, &PathStep::reach) - path.steps.begin();
  const bool ends_short = path.reach() % manifest.block_tokens() != 0;
  rate_path(core.tree, manifest, path, core.tree.demand().note_put({keys, stored, ends_short}), path.reach());
  if (checkpoint_at(path, path.reach()) != nullptr) {
    discount_passed_checkpoints(core.tree, path);
  }
}

void rate_what_is_left(Core& core, const Entry& victim) {
  Entry* node = victim.parent;
  if (node == nullptr || node->state != EntryState::Live ||
      (victim.kind != EntryKind::Checkpoint && victim.usage.standing.discount_log2 != eviction::kWorthless)) {
    return;
  }
  const auto is_other = [&](const Entry& entry) {
    return &entry != &victim && entry.kind != EntryKind::Window;
  };
  const auto manifest = core.manifests.find(node->scope->key.manifest);
  if (manifest && std::ranges::none_of(node->branches, is_other) &&
      std::ranges::none_of(node->attachments, is_other) &&
      model::last_length_without_checkpoint(*manifest, node->tokens.end) <= node->tokens.begin) {
    const EvictionRank worthless{node->usage.standing.tick, 0, eviction::kWorthless};
    core.tree.rate(*node, worthless);
    for (Entry& window : node->attachments) {
      core.tree.rate(window, worthless);
    }
  }
}

}  // namespace statecache::store
