#include "eviction/recording.h"

#include <algorithm>
#include <cmath>

namespace statecache::eviction {
namespace {

// For a block whose first mention was cut from the file. It shares nothing with others.
std::string steps_from(uint64_t id, uint64_t tokens) {
  std::string steps = std::to_string(id);
  std::ranges::reverse(steps);
  steps.resize(tokens, '?');
  return steps;
}

}  // namespace

Recording::Run* Recording::follow(Run* from, std::string_view steps) {
  while (!steps.empty()) {
    Run*& child = from->children[steps.front()];
    if (child == nullptr) {
      child = &runs_.emplace_back(Run{from, std::string(steps)});
    }
    const auto shared = static_cast<size_t>(std::ranges::mismatch(steps, child->steps).in1 - steps.begin());
    if (shared < child->steps.size()) {
      // The old run keeps its end, since blocks and lines point to it.
      Run* start =
          &runs_.emplace_back(Run{from, child->steps.substr(0, shared), {{child->steps[shared], child}}});
      child->parent = start;
      child->steps.erase(0, shared);
      child = start;
    }
    from = child;
    steps.remove_prefix(shared);
  }
  return from;
}

void Recording::add(Line line, std::span<const std::string> steps) {
  Run* run = &runs_.front();
  for (size_t block = 0; block < line.ids.size(); ++block) {
    Run*& last = last_runs_[line.ids[block]];
    if (last == nullptr) {
      const uint64_t tokens = std::min(Trace::kBlockTokens, line.prompt_tokens - block * Trace::kBlockTokens);
      const std::string own =
          steps[block].size() == tokens ? steps[block] : steps_from(line.ids[block], tokens);
      last = run;
      for (size_t begin = 0; begin < tokens; begin += Trace::kFineBlockTokens) {
        last = follow(last, std::string_view(own).substr(begin, Trace::kFineBlockTokens));
      }
    }
    run = last;
  }
  Model& model = models_[line.model];
  model.new_tokens += static_cast<double>(line.new_tokens);
  model.row_bytes += static_cast<double>(line.row_bytes);
  model.checkpoint_bytes = std::max(model.checkpoint_bytes, static_cast<double>(line.checkpoint_bytes));
  line.ids = std::vector<uint64_t>();
  lines_.emplace_back(std::move(line), run);
}

std::optional<Trace> Recording::to_trace(size_t max_ids) const {
  Model all;
  for (const auto& [name, model] : models_) {
    all = {all.new_tokens + model.new_tokens, all.row_bytes + model.row_bytes};
  }
  Trace trace;
  trace.token_bytes = all.new_tokens > 0 ? std::max(all.row_bytes / all.new_tokens, 1.0) : 0;
  const auto space_of = [&](double bytes) {
    return static_cast<uint32_t>(std::clamp(std::round(bytes / std::max(trace.token_bytes, 1.0)), 1.0, 1e9));
  };
  for (const auto& [line, last] : lines_) {
    const Model& model = models_.at(line.model);
    const double token_bytes =
        model.new_tokens > 0 ? model.row_bytes / model.new_tokens : std::max(trace.token_bytes, 1.0);
    std::vector<uint64_t> ids;
    std::vector<Trace::Size> sizes;
    for (const Run* run = last; run->parent != nullptr; run = run->parent) {
      const auto tokens = static_cast<uint32_t>(run->steps.size());
      ids.push_back(static_cast<unsigned char>(run->steps.front()));
      sizes.push_back({tokens, space_of(tokens * token_bytes)});
    }
    std::ranges::reverse(ids);
    std::ranges::reverse(sizes);
    Trace::Request request = line.request;
    request.checkpoint_space = model.checkpoint_bytes > 0 ? space_of(model.checkpoint_bytes) : 0;
    if (!ids.empty() &&
        (trace.id_count() + ids.size() > max_ids || !trace.add(std::move(request), ids, sizes))) {
      return std::nullopt;
    }
  }
  return trace;
}

}  // namespace statecache::eviction
