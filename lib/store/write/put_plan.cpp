#include "store/write/put_plan.h"

#include <bit>

#include "manifest/stored_size.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// A lookup or a read parses all of a footer, so these keep that quick.
constexpr uint64_t kMaxExtentSegments = 4096;
constexpr uint64_t kMaxExtentTokenIds = 16384;
// More than a block adds to a footer and to the index, beside its tokens and segments.
constexpr uint64_t kBlockOverheadBytes = 1024;

class Planner {
 public:
  Planner(const Manifest& manifest, uint64_t tokens, const Path& path)
      : manifest_(manifest), tokens_(tokens), path_(path), first_rows_(manifest.tensors().size()) {}

  Result<PutPlan> plan(std::span<const model::Offer> offers) {
    for (const model::Offer& offer : offers) {
      SC_TRY(note(offer));
    }
    plan_.reused_tokens = path_.reach();
    plan_.reused.assign(path_.steps.begin(), path_.steps.end());
    SC_TRY(plan_rows());
    for (const uint32_t window : window_sizes(manifest_)) {
      SC_TRY(plan_window(window));
    }
    SC_TRY(plan_checkpoint());
    for (const TensorGroup& group : plan_.groups) {
      list_missing(group);
    }
    std::ranges::stable_sort(plan_.missing, {}, &model::TensorRows::tensor);
    return std::move(plan_);
  }

 private:
  const TensorSpec& spec(uint32_t tensor) const { return manifest_.tensors()[tensor]; }
  std::string name(uint32_t tensor) const { return util::quote(spec(tensor).name); }

  template <class Predicate>
  std::vector<uint32_t> tensors_where(const Predicate& wanted) const {
    std::vector<uint32_t> tensors;
    for (uint32_t tensor = 0; tensor < first_rows_.size(); ++tensor) {
      if (wanted(spec(tensor))) {
        tensors.push_back(tensor);
      }
    }
    return tensors;
  }

  Status note(const model::Offer& offer) {
    if (offer.tensor >= first_rows_.size()) {
      return util::invalid("tensor number {} is offered, and the manifest has {} tensors", offer.tensor,
                           first_rows_.size());
    }
    if (first_rows_[offer.tensor]) {
      return util::invalid("tensor {} is offered twice", name(offer.tensor));
    }
    const TensorSpec& tensor = spec(offer.tensor);
    const uint64_t last_start = tensor.role == Role::State ? 0 : model::rows_of(tensor, {0, tokens_}).end;
    if (offer.first_row > last_start) {
      return util::invalid("tensor {}: first_row is {}, expected at most {}", name(offer.tensor),
                           offer.first_row, last_start);
    }
    first_rows_[offer.tensor] = offer.first_row;
    return {};
  }

  Status require(uint32_t tensor, Range rows) const {
    if (rows.empty()) {
      return {};
    }
    if (!first_rows_[tensor]) {
      return util::invalid("tensor {} is missing from the put, which needs its rows {} to {}", name(tensor),
                           rows.begin, rows.end);
    }
    if (*first_rows_[tensor] > rows.begin) {
      return util::fail(ErrorCode::MissingPrefix,
                        "tensor {} is given from row {}, but the store lacks it from row {}", name(tensor),
                        *first_rows_[tensor], rows.begin);
    }
    return {};
  }

  // Cuts tokens where their blocks end, and the extents that hold them.
  void cut(Range tokens, std::vector<Range>& blocks) const {
    const uint64_t block_tokens = manifest_.block_tokens();
    while (!tokens.empty()) {
      const uint64_t block_end = (tokens.begin / block_tokens + 1) * block_tokens;
      const uint64_t end = tokens.begin < path_.reach()
                               ? std::min(block_end, path_.step_of(tokens.begin).tokens.end)
                               : block_end;
      blocks.push_back({tokens.begin, std::min(end, tokens.end)});
      tokens.begin = end;
    }
  }

  // Every new node is in a file, even without rows, since the index is rebuilt from the files.
  Status plan_rows() {
    TensorGroup group{.tensors = tensors_where([](const TensorSpec& each) {
                        return each.role != Role::State && each.window == 0;
                      })};
    const Range fresh{path_.reach(), tokens_};
    for (const uint32_t tensor : group.tensors) {
      SC_TRY(require(tensor, model::rows_of(spec(tensor), fresh)));
    }
    cut(fresh, group.blocks);
    plan_.groups.push_back(std::move(group));
    return {};
  }

  Status plan_window(uint32_t window) {
    const Range needed = window_of(window, tokens_);
    if (needed.empty()) {
      return {};
    }
    TensorGroup group{
        .kind = ExtentKind::Window, .window = window, .tensors = tensors_where([&](const TensorSpec& each) {
                                                        return each.window == window;
                                                      })};
    // A row is of use only if every tensor of the window has it.
    uint64_t offered_from = 0;
    for (const uint32_t tensor : group.tensors) {
      offered_from = std::max(offered_from, first_rows_[tensor].value_or(tokens_));
    }
    const Range kept{std::min(offered_from, needed.begin), tokens_};
    plan_.has_early_window_rows |= kept.begin < needed.begin;
    const std::vector<FileRange> stored = window_ranges(path_, window, kept);
    plan_.reused.insert(plan_.reused.end(), stored.begin(), stored.end());
    for (const Range gap : gaps_in(stored, kept)) {
      for (const uint32_t tensor : group.tensors) {
        SC_TRY(require(tensor, gap));
      }
      cut(gap, group.blocks);
    }
    plan_.groups.push_back(std::move(group));
    return {};
  }

  Status plan_checkpoint() {
    TensorGroup group{.kind = ExtentKind::Checkpoint, .blocks = {{tokens_ - 1, tokens_}}};
    std::optional<uint32_t> lacking;
    for (const uint32_t tensor :
         tensors_where([](const TensorSpec& each) { return each.role == Role::State; })) {
      const bool has_values = !model::rows_of_hit(manifest_, tensor, tokens_).empty();
      if (first_rows_[tensor] && tokens_ < spec(tensor).due_at_tokens) {
        return util::invalid("tensor {} isn't due until {} tokens, and the prompt has {}", name(tensor),
                             spec(tensor).due_at_tokens, tokens_);
      }
      if (has_values && first_rows_[tensor]) {
        group.tensors.push_back(tensor);
      } else if (has_values && spec(tensor).optional) {
        group.omitted.push_back(tensor);
      } else if (has_values && !lacking) {
        lacking = tensor;
      }
    }
    if (group.tensors.empty()) {
      return {};
    }
    if (lacking) {
      return util::invalid("tensor {} is missing from the put: a checkpoint needs it beside {}",
                           name(*lacking), name(group.tensors.front()));
    }
    if (const ExtentPtr stored = path_.reach() == tokens_ ? checkpoint_at(path_, tokens_) : nullptr) {
      plan_.reused.push_back({stored, stored->tokens});
    } else {
      plan_.groups.push_back(std::move(group));
    }
    return {};
  }

  void list_missing(const TensorGroup& group) {
    std::vector<Range> runs;
    for (const Range block : group.blocks) {
      if (!runs.empty() && runs.back().end == block.begin) {
        runs.back().end = block.end;
      } else {
        runs.push_back(block);
      }
    }
    for (const uint32_t tensor : group.tensors) {
      for (const Range run : runs) {
        if (const Range rows = rows_in_block(spec(tensor), run); !rows.empty()) {
          plan_.missing.push_back({tensor, rows});
        }
      }
    }
  }

  const Manifest& manifest_;
  uint64_t tokens_;
  const Path& path_;
  std::vector<std::optional<uint64_t>> first_rows_;  // of the tensors that are offered
  PutPlan plan_;
};

uint64_t early_window_bytes(const Manifest& manifest, uint64_t tokens) {
  uint64_t bytes = 0;
  for (uint32_t tensor = 0; tensor < manifest.tensors().size(); ++tensor) {
    const TensorSpec& spec = manifest.tensors()[tensor];
    if (const auto values = model::row_values(manifest, tensor, tokens); values && spec.window > 1) {
      bytes +=
          model::nominal_bytes(spec, manifest.block_tokens(), window_of(spec.window, tokens).begin, *values);
    }
  }
  return bytes;
}

}  // namespace

Range rows_in_block(const TensorSpec& tensor, Range tokens) {
  return tensor.role == Role::State ? Range{0, 1} : model::rows_of(tensor, tokens);
}

Result<PutPlan> plan_put(const Manifest& manifest, uint64_t tokens, const Path& path,
                         std::span<const model::Offer> offers) {
  return Planner(manifest, tokens, path).plan(offers);
}

uint32_t blocks_per_extent(const Manifest& manifest, uint64_t extent_bytes) {
  const uint64_t tokens = manifest.block_tokens();
  uint64_t bytes = 0;
  uint64_t segments = 0;
  for (uint32_t tensor = 0; tensor < manifest.tensors().size(); ++tensor) {
    const TensorSpec& spec = manifest.tensors()[tensor];
    const auto values = model::row_values(manifest, tensor, tokens);
    if (!values) {
      return 1;
    }
    if (spec.role != Role::State && spec.window == 0) {
      const uint64_t rows = model::rows_of(spec, {0, tokens}).size();
      bytes += model::nominal_bytes(spec, manifest.block_tokens(), rows, *values);
      segments += 1 + rows * *values / model::piece_values(spec);
    }
  }
  const uint64_t blocks = std::min(
      {extent_bytes / std::max<uint64_t>(bytes, 1), kMaxExtentSegments / std::max<uint64_t>(segments, 1),
       kMaxExtentTokenIds / (tokens * manifest.batch()), uint64_t{kMaxExtentBlocks}});
  return static_cast<uint32_t>(std::bit_floor(std::max<uint64_t>(blocks, 1)));
}

uint64_t prefix_disk_bytes(const Manifest& manifest, uint64_t tokens, uint64_t stored_bytes) {
  const uint64_t block_tokens = manifest.block_tokens();
  uint64_t files = (tokens + block_tokens - 1) / block_tokens + 1;
  for (const uint32_t window : window_sizes(manifest)) {
    files += window_of(window, tokens).size() / block_tokens + 2;
  }
  const uint64_t token_bytes = sizeof(uint32_t) * manifest.batch() * std::min(tokens, block_tokens);
  const uint64_t file_overhead = util::disk_bytes_of(1) + kBlockOverheadBytes + token_bytes +
                                 kSegmentFooterBytes * manifest.tensors().size();
  return stored_bytes + stored_bytes / 512 + files * file_overhead;
}

uint64_t fitting_tokens(const Manifest& manifest, uint64_t tokens, uint64_t bytes, bool all_window_rows) {
  const auto fits = [&](uint64_t length) {
    const auto size = manifest.size(length);
    if (!size || size->stored_bytes > bytes) {
      return false;
    }
    uint64_t needed = prefix_disk_bytes(manifest, length, size->stored_bytes);
    if (all_window_rows) {
      needed += window_sizes(manifest).size() * prefix_disk_bytes(manifest, length, 0) +
                early_window_bytes(manifest, length);
    }
    return needed <= bytes;
  };
  uint64_t low = 0;
  while (low < tokens) {
    const uint64_t middle = low + (tokens - low + 1) / 2;
    if (fits(middle)) {
      low = middle;
    } else {
      tokens = middle - 1;
    }
  }
  return low;
}

}  // namespace statecache::store
