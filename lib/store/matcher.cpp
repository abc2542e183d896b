#include "store/matcher.h"

#include <boost/range/iterator_range_core.hpp>

namespace statecache::store {
namespace {

// The steps that hold any of those tokens, which lie within the path's reach.
std::span<const PathStep> steps_in(const Path& path, Range tokens) {
  if (tokens.empty()) {
    return {};
  }
  return {&path.step_of(tokens.begin), &path.step_of(tokens.end - 1) + 1};
}

// clang before 16 can't compile libstdc++'s views.
auto backwards(std::span<const PathStep> steps) {
  return boost::make_iterator_range(steps.rbegin(), steps.rend());
}

// The lengths at which one manifest can supply every tensor.
class Lengths {
 public:
  Lengths(const Manifest& manifest, const Path& path) : manifest_(manifest), path_(path) {
    for (const uint32_t window : window_sizes(manifest)) {
      if (window > 1) {
        windows_.push_back({window, whole_window_lengths(window)});
      }
    }
  }

  // Each gives the greatest length up to `length` that passes its test, or 0.
  uint64_t with_windows(uint64_t length) const {
    for (const Window& window : windows_) {
      const auto after = std::ranges::upper_bound(window.lengths, length, {}, &Range::begin);
      length = after == window.lengths.begin() ? 0 : std::min(length, std::prev(after)->end - 1);
    }
    return length;
  }

  uint64_t with_state(uint64_t length) const {
    uint64_t best = model::last_length_without_checkpoint(manifest_, length);
    for (const PathStep& step : backwards(steps_in(path_, {best, length}))) {
      if (step.reach <= best) {
        break;
      }
      for (const Entry& entry : step.node->attachments) {
        if (entry.kind == EntryKind::Checkpoint && entry.tokens.end <= std::min(length, step.reach)) {
          best = std::max(best, entry.tokens.end);
        }
      }
    }
    return best;
  }

  uint32_t widest_window() const { return windows_.empty() ? 1 : windows_.back().size; }

 private:
  struct Window {
    uint32_t size = 0;
    std::vector<Range> lengths;
  };

  std::vector<Range> whole_window_lengths(uint32_t window) const {
    std::vector<Range> lengths;
    Range run;
    const auto close_run = [&] {
      const Range whole{run.begin == 0 ? 1 : run.begin + window - 1, run.end + 1};
      if (!whole.empty()) {
        lengths.push_back(whole);
      }
    };
    for (const Share& share : window_shares(path_, window, {0, path_.reach()})) {
      if (share.tokens.begin > run.end) {
        close_run();
        run.begin = share.tokens.begin;
      }
      run.end = share.tokens.end;
    }
    close_run();
    return lengths;
  }

  const Manifest& manifest_;
  const Path& path_;
  std::vector<Window> windows_;
};

// Applies a function that never raises a length until the length stays.
template <class Lower>
uint64_t settle(uint64_t length, const Lower& lower) {
  for (uint64_t next = lower(length); next != length; next = lower(length)) {
    length = next;
  }
  return length;
}

StopReason why_rows_end(PrefixTree& tree, const Candidate& candidate) {
  const uint64_t reach = candidate.path.reach();
  const Digest next = candidate.prompt.block_of(reach).key_at(reach + 1);
  if (const auto removal = tree.history().find(next, EntryKind::Rows)) {
    return removal->reason;
  }
  if (tree.has_hole(next)) {
    return StopReason::Damaged;
  }
  return tree.scopes().contains(candidate.scope) ? StopReason::Diverged : StopReason::UnknownManifest;
}

// Why an attachment that ended within `tokens` was removed, if one is known to have been.
std::optional<StopReason> why_removed(PrefixTree& tree, const Path& path, EntryKind kind, Range tokens) {
  for (const PathStep& step : backwards(steps_in(path, tokens))) {
    const auto removal = tree.history().find(step.node->node, kind);
    if (removal && removal->end_token > tokens.begin &&
        removal->end_token <= std::min(tokens.end, step.reach)) {
      return removal->reason;
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<uint32_t> window_sizes(const Manifest& manifest) {
  std::vector<uint32_t> sizes;
  for (const TensorSpec& tensor : manifest.tensors()) {
    if (tensor.window > 0 && std::ranges::find(sizes, tensor.window) == sizes.end()) {
      sizes.push_back(tensor.window);
    }
  }
  std::ranges::sort(sizes);
  return sizes;
}

std::vector<Share> window_shares(const Path& path, uint32_t window, Range tokens) {
  std::vector<Share> found;
  // After racing puts, a window file may start before the node that it is attached to.
  for (const PathStep& step : steps_in(path, {tokens.begin, path.reach()})) {
    for (Entry& entry : step.node->attachments) {
      const Range valid = entry.tokens.clip({0, step.reach}).clip(tokens);
      if (entry.kind == EntryKind::Window && entry.window == window && !valid.empty()) {
        found.push_back({&entry, valid});
      }
    }
  }
  std::ranges::stable_sort(found, {}, [](const Share& share) { return share.tokens.begin; });
  std::vector<Share> shares;
  for (Share share : found) {
    share.tokens.begin = std::max(share.tokens.begin, shares.empty() ? 0 : shares.back().tokens.end);
    if (!share.tokens.empty()) {
      shares.push_back(share);
    }
  }
  return shares;
}

std::vector<Range> gaps_in(std::span<const Share> shares, Range tokens) {
  std::vector<Range> gaps;
  for (const Share& share : shares) {
    if (share.tokens.begin > tokens.begin) {
      gaps.push_back({tokens.begin, share.tokens.begin});
    }
    tokens.begin = share.tokens.end;
  }
  if (!tokens.empty()) {
    gaps.push_back(tokens);
  }
  return gaps;
}

Entry* checkpoint_at(const Path& path, uint64_t length) {
  for (Entry& entry : path.step_of(length - 1).node->attachments) {
    if (entry.kind == EntryKind::Checkpoint && entry.tokens.end == length) {
      return &entry;
    }
  }
  return nullptr;
}

std::vector<Share> shares_of(const Manifest& manifest, const Path& path, uint64_t length) {
  std::vector<Share> shares;
  for (const PathStep& step : steps_in(path, {0, std::min(length, path.reach())})) {
    shares.push_back({step.node, {step.node->tokens.begin, std::min(step.reach, length)}});
  }
  for (const uint32_t window : window_sizes(manifest)) {
    std::ranges::copy(window_shares(path, window, window_of(window, length)), std::back_inserter(shares));
  }
  if (Entry* checkpoint = length <= path.reach() ? checkpoint_at(path, length) : nullptr) {
    shares.push_back({checkpoint, checkpoint->tokens});
  }
  return shares;
}

uint64_t longest_hit(const Manifest& manifest, const Path& path, uint64_t max_tokens) {
  const Lengths lengths(manifest, path);
  return settle(std::min(max_tokens, path.reach()),
                [&](uint64_t length) { return lengths.with_state(lengths.with_windows(length)); });
}

Match best_match(PrefixTree& tree, std::span<const Candidate> candidates, const Prompt& prompt,
                 uint64_t max_tokens, uint32_t align) {
  const auto allowed = [&](uint64_t length) { return model::outside_marks(prompt, length / align * align); };
  const Candidate& shortest =
      *std::ranges::min_element(candidates, {}, [](const Candidate& each) { return each.path.reach(); });
  const uint64_t limit = settle(std::min(max_tokens, prompt.length()), allowed);
  const uint64_t rows_limit = settle(std::min(limit, shortest.path.reach()), allowed);

  std::vector<Lengths> all_lengths;
  for (const Candidate& candidate : candidates) {
    all_lengths.emplace_back(candidate.manifest, candidate.path);
  }
  Match match{.matched_tokens = model::outside_marks(prompt, shortest.path.reach())};
  if (const Entry* tail = candidates.front().path.tail()) {
    match.prefix_id = tail->node;
  }
  match.tokens = settle(rows_limit, [&](uint64_t length) {
    for (const Lengths& lengths : all_lengths) {
      length = lengths.with_state(lengths.with_windows(length));
    }
    return allowed(length);
  });

  if (match.tokens == rows_limit) {
    match.reason = match.tokens == limit ? StopReason::Complete : why_rows_end(tree, shortest);
    return match;
  }
  for (size_t i = 0; i < candidates.size(); ++i) {
    const Path& path = candidates[i].path;
    if (all_lengths[i].with_state(rows_limit) != rows_limit) {
      match.reason = why_removed(tree, path, EntryKind::Checkpoint, {match.tokens, rows_limit})
                         .value_or(StopReason::NoCheckpoint);
      break;
    }
    if (all_lengths[i].with_windows(rows_limit) != rows_limit) {
      const Range window = window_of(all_lengths[i].widest_window(), rows_limit);
      match.reason =
          why_removed(tree, path, EntryKind::Window, window).value_or(StopReason::IncompleteWindow);
      break;
    }
  }
  // Eviction takes a prompt's tail first, and with it the checkpoint or window that the rest lacks.
  if (rows_limit < limit) {
    const StopReason rows_reason = why_rows_end(tree, shortest);
    match.reason = rows_reason == StopReason::Diverged ? match.reason : rows_reason;
  }
  return match;
}

}  // namespace statecache::store
