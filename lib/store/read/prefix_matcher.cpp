#include "store/read/prefix_matcher.h"

#include <boost/range/iterator_range_core.hpp>

#include "util/try.h"

namespace statecache::store {
namespace {

// Sets how far the blocks follow the step's extent, whose node at the step's first token they share.
Status follow_extent(ExtentSource& source, std::span<const Block> blocks, PathStep& step) {
  const Extent& extent = *step.extent;
  const uint64_t length = blocks.back().range().end;
  const auto key_at = [&](uint64_t prefix) { return block_at(blocks, prefix - 1).key_at(prefix); };
  if (extent.is_batch()) {
    step.tokens.end = std::min(length, extent.tokens_of(step.first_node).end);
    return {};
  }
  if (extent.tokens.end <= length && key_at(extent.tokens.end) == extent.end_key) {
    step.tokens.end = extent.tokens.end;
    return {};
  }
  // A node's key covers every token up to its first, so the nodes that match come before those that don't.
  const auto is_shared = [&](const Node& node) {
    const uint64_t begin = extent.tokens_of(&node - extent.nodes.data()).begin;
    return begin < length && key_at(begin + 1) == node.key;
  };
  const auto parting =
      std::partition_point(extent.nodes.begin() + step.first_node + 1, extent.nodes.end(), is_shared);
  const NodeRef last{step.extent, static_cast<uint32_t>(parting - extent.nodes.begin() - 1)};
  const Range tokens = last.tokens();
  step.tokens.end = tokens.begin + 1;
  if (step.tokens.end < std::min(tokens.end, length)) {
    SC_ASSIGN(const auto stored, source.stored_block(last));
    const uint64_t reach = block_at(blocks, tokens.begin).follow(stored->span, stored->block_begin);
    step.tokens.end = std::clamp(reach, step.tokens.end, tokens.end);
  }
  return {};
}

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
      if (step.tokens.end <= best) {
        break;
      }
      for (const ExtentPtr& attachment : step.attachments()) {
        if (attachment->kind == ExtentKind::Checkpoint &&
            step.tokens.clip({0, length}).contains(attachment->tokens)) {
          best = std::max(best, attachment->tokens.end);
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

  // Each unbroken run of window rows gives the lengths whose window lies within it.
  std::vector<Range> whole_window_lengths(uint32_t window) const {
    std::vector<Range> lengths;
    Range run;
    const auto close_run = [&] {
      const Range whole{run.begin == 0 ? 1 : run.begin + window - 1, run.end + 1};
      if (!whole.empty()) {
        lengths.push_back(whole);
      }
    };
    for (const FileRange& range : window_ranges(path_, window, {0, path_.reach()})) {
      if (range.tokens.begin > run.end) {
        close_run();
        run.begin = range.tokens.begin;
      }
      run.end = range.tokens.end;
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

// Why an attachment that ended within `tokens` was removed, if one is known to have been.
std::optional<StopReason> why_removed(const RemovalHistory& history, const Path& path, ExtentKind kind,
                                      Range tokens) {
  for (uint64_t end = tokens.end; end > tokens.begin;) {
    const NodeRef node = path.node_at(end - 1);
    const auto removal = history.find(node.key(), kind);
    if (removal && removal->end_token > tokens.begin && removal->end_token <= end) {
      return removal->reason;
    }
    end = node.tokens().begin;
  }
  return std::nullopt;
}

}  // namespace

Status walk(ExtentSource& source, std::span<const Block> blocks, Path& path) {
  if (blocks.empty()) {
    return {};
  }
  for (uint64_t position = std::max(path.reach(), blocks.front().range().begin);
       position < blocks.back().range().end; position = path.reach()) {
    SC_ASSIGN(const NodeRef node, source.find(block_at(blocks, position).key_at(position + 1)));
    if (!node) {
      break;
    }
    PathStep step{{node.extent, {position, position + 1}, node.index}, source.attachments_of(*node.extent)};
    Status followed = follow_extent(source, blocks, step);
    if (!followed && node.extent->refs.is_removed()) {
      break;
    }
    path.steps.push_back(std::move(step));
    SC_TRY(std::move(followed));
  }
  return {};
}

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

std::vector<FileRange> window_ranges(const Path& path, uint32_t window, Range tokens) {
  std::vector<FileRange> found;
  // After racing puts, a window file may start before the extent that it is attached to.
  for (const PathStep& step : steps_in(path, {tokens.begin, path.reach()})) {
    for (const ExtentPtr& attachment : step.attachments()) {
      const Range valid = attachment->tokens.clip({0, step.tokens.end}).clip(tokens);
      if (attachment->kind == ExtentKind::Window && attachment->window == window && !valid.empty()) {
        found.push_back({attachment, valid});
      }
    }
  }
  std::ranges::stable_sort(found, {}, [](const FileRange& range) { return range.tokens.begin; });
  std::vector<FileRange> ranges;
  for (FileRange& range : found) {
    range.tokens.begin = std::max(range.tokens.begin, ranges.empty() ? 0 : ranges.back().tokens.end);
    if (!range.tokens.empty()) {
      ranges.push_back(std::move(range));
    }
  }
  return ranges;
}

std::vector<Range> gaps_in(std::span<const FileRange> ranges, Range tokens) {
  std::vector<Range> gaps;
  for (const FileRange& range : ranges) {
    if (range.tokens.begin > tokens.begin) {
      gaps.push_back({tokens.begin, range.tokens.begin});
    }
    tokens.begin = range.tokens.end;
  }
  if (!tokens.empty()) {
    gaps.push_back(tokens);
  }
  return gaps;
}

bool has_window_rows(const Path& path, uint32_t window, Range tokens) {
  return tokens.empty() || gaps_in(window_ranges(path, window, tokens), tokens).empty();
}

ExtentPtr checkpoint_at(const Path& path, uint64_t length) {
  for (const ExtentPtr& attachment : path.step_of(length - 1).attachments()) {
    if (attachment->kind == ExtentKind::Checkpoint && attachment->tokens.end == length) {
      return attachment;
    }
  }
  return nullptr;
}

std::vector<FileRange> ranges_of(const Manifest& manifest, const Path& path, uint64_t length) {
  std::vector<FileRange> ranges;
  for (const PathStep& step : steps_in(path, {0, std::min(length, path.reach())})) {
    ranges.push_back({step.extent, step.tokens.clip({0, length}), step.first_node});
  }
  for (const uint32_t window : window_sizes(manifest)) {
    std::ranges::move(window_ranges(path, window, window_of(window, length)), std::back_inserter(ranges));
  }
  if (const ExtentPtr checkpoint = length <= path.reach() ? checkpoint_at(path, length) : nullptr) {
    ranges.push_back({checkpoint, checkpoint->tokens});
  }
  return ranges;
}

uint64_t longest_hit(const Manifest& manifest, const Path& path, uint64_t max_tokens) {
  const Lengths lengths(manifest, path);
  return settle(std::min(max_tokens, path.reach()),
                [&](uint64_t length) { return lengths.with_state(lengths.with_windows(length)); });
}

StopReason why_absent(const Digest& node, const ModelNamespace& scope, const ExtentMap& map,
                      const RemovalHistory& history) {
  if (const auto removal = history.find(node, ExtentKind::Rows)) {
    return removal->reason;
  }
  return map.has_model(scope) ? StopReason::Diverged : StopReason::UnknownManifest;
}

Match best_match(std::span<const Candidate> candidates, const Prompt& prompt, uint64_t max_tokens,
                 uint32_t align, const ExtentMap& map, const RemovalHistory& history) {
  const auto allowed = [&](uint64_t length) { return model::outside_marks(prompt, length / align * align); };
  const Candidate& shortest =
      *std::ranges::min_element(candidates, {}, [](const Candidate& each) { return each.path.reach(); });
  const uint64_t reach = shortest.path.reach();
  const uint64_t limit = settle(std::min(max_tokens, prompt.length()), allowed);
  const uint64_t rows_limit = settle(std::min(limit, reach), allowed);
  const auto why_rows_end = [&] {
    return why_absent(shortest.prompt.block_of(reach).key_at(reach + 1), shortest.scope, map, history);
  };

  std::vector<Lengths> all_lengths;
  for (const Candidate& candidate : candidates) {
    all_lengths.emplace_back(candidate.manifest, candidate.path);
  }
  Match match{.matched_tokens = model::outside_marks(prompt, reach),
              .prefix_id = candidates.front().path.last_key()};
  match.tokens = settle(rows_limit, [&](uint64_t length) {
    for (const Lengths& lengths : all_lengths) {
      length = lengths.with_state(lengths.with_windows(length));
    }
    return allowed(length);
  });

  if (match.tokens == rows_limit) {
    match.reason = match.tokens == limit ? StopReason::Complete : why_rows_end();
    return match;
  }
  for (size_t i = 0; i < candidates.size(); ++i) {
    const Path& path = candidates[i].path;
    if (all_lengths[i].with_state(rows_limit) != rows_limit) {
      match.reason = why_removed(history, path, ExtentKind::Checkpoint, {match.tokens, rows_limit})
                         .value_or(StopReason::NoCheckpoint);
      break;
    }
    if (all_lengths[i].with_windows(rows_limit) != rows_limit) {
      const Range window = window_of(all_lengths[i].widest_window(), rows_limit);
      match.reason =
          why_removed(history, path, ExtentKind::Window, window).value_or(StopReason::IncompleteWindow);
      break;
    }
  }
  // Eviction takes a prompt's tail first, and with it the checkpoint or window that the rest lacks.
  if (rows_limit < limit) {
    const StopReason rows_reason = why_rows_end();
    match.reason = rows_reason == StopReason::Diverged ? match.reason : rows_reason;
  }
  return match;
}

}  // namespace statecache::store
