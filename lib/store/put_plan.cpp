#include "store/put_plan.h"

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

class Planner {
 public:
  Planner(const Manifest& manifest, uint64_t tokens, const Path& path)
      : manifest_(manifest), tokens_(tokens), path_(path), first_rows_(manifest.tensors().size()) {}

  Result<PutPlan> plan(std::span<const model::Offer> offers) {
    for (const model::Offer& offer : offers) {
      SC_TRY(note(offer));
    }
    plan_.reused_tokens = path_.reach();
    for (const PathStep& step : path_.steps) {
      plan_.reused.push_back(step.node);
    }
    SC_TRY(plan_rows());
    for (const uint32_t window : window_sizes(manifest_)) {
      SC_TRY(plan_window(window));
    }
    SC_TRY(plan_checkpoint());
    for (const FileGroup& group : plan_.groups) {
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

  // Cuts tokens where the nodes that hold them end, or will.
  void cut(Range tokens, std::vector<Range>& files) const {
    const uint64_t block_tokens = manifest_.block_tokens();
    while (!tokens.empty()) {
      const uint64_t end = tokens.begin < path_.reach() ? path_.step_of(tokens.begin).reach
                                                        : (tokens.begin / block_tokens + 1) * block_tokens;
      files.push_back({tokens.begin, std::min(end, tokens.end)});
      tokens.begin = end;
    }
  }

  // Every new node has a file, even without rows, since the index is rebuilt from the files.
  Status plan_rows() {
    FileGroup group{.tensors = tensors_where(
                        [](const TensorSpec& each) { return each.role != Role::State && each.window == 0; })};
    const Range fresh{path_.reach(), tokens_};
    for (const uint32_t tensor : group.tensors) {
      SC_TRY(require(tensor, model::rows_of(spec(tensor), fresh)));
    }
    cut(fresh, group.files);
    plan_.groups.push_back(std::move(group));
    return {};
  }

  Status plan_window(uint32_t window) {
    const Range needed = window_of(window, tokens_);
    if (needed.empty()) {
      return {};
    }
    FileGroup group{.kind = EntryKind::Window,
                    .window = window,
                    .tensors = tensors_where([&](const TensorSpec& each) { return each.window == window; })};
    // A row is of use only if every tensor of the window has it.
    uint64_t offered_from = 0;
    for (const uint32_t tensor : group.tensors) {
      offered_from = std::max(offered_from, first_rows_[tensor].value_or(tokens_));
    }
    const Range kept{std::min(offered_from, needed.begin), tokens_};
    plan_.has_early_window_rows |= kept.begin < needed.begin;
    const std::vector<Share> stored = window_shares(path_, window, kept);
    for (const Share& share : stored) {
      plan_.reused.push_back(share.entry);
    }
    for (const Range gap : gaps_in(stored, kept)) {
      for (const uint32_t tensor : group.tensors) {
        SC_TRY(require(tensor, gap));
      }
      cut(gap, group.files);
    }
    plan_.groups.push_back(std::move(group));
    return {};
  }

  Status plan_checkpoint() {
    FileGroup group{.kind = EntryKind::Checkpoint, .files = {{tokens_ - 1, tokens_}}};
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
    if (Entry* stored = path_.reach() == tokens_ ? checkpoint_at(path_, tokens_) : nullptr) {
      plan_.reused.push_back(stored);
    } else {
      plan_.groups.push_back(std::move(group));
    }
    return {};
  }

  void list_missing(const FileGroup& group) {
    std::vector<Range> runs;
    for (const Range file : group.files) {
      if (!runs.empty() && runs.back().end == file.begin) {
        runs.back().end = file.end;
      } else {
        runs.push_back(file);
      }
    }
    for (const uint32_t tensor : group.tensors) {
      for (const Range run : runs) {
        if (const Range rows = rows_in_file(spec(tensor), run); !rows.empty()) {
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

}  // namespace

Range rows_in_file(const TensorSpec& tensor, Range tokens) {
  return tensor.role == Role::State ? Range{0, 1} : model::rows_of(tensor, tokens);
}

Result<PutPlan> plan_put(const Manifest& manifest, uint64_t tokens, const Path& path,
                         std::span<const model::Offer> offers) {
  return Planner(manifest, tokens, path).plan(offers);
}

}  // namespace statecache::store
