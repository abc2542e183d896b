#include "client/read_plan.h"

#include <algorithm>

#include "client/layout.h"

namespace statecache::client {
namespace {

constexpr uint32_t kMaxThreads = 256;
constexpr uint64_t kShareGrowthDivisor = 8;

}  // namespace

bool has_tensor(const Lease& lease, uint32_t part, uint32_t tensor) {
  const Manifest& manifest = lease.manifests[part];
  const uint64_t tokens = lease.match.tokens;
  if (tokens == 0 || tokens < manifest.tensors()[tensor].due_at_tokens) {
    return false;
  }
  return all_rows(manifest, tensor, tokens).empty() || std::ranges::count(lease.omitted[part], tensor) == 0;
}

Result<ReadPlan> ReadPlan::make(const Lease& lease, const ReadOptions& options) {
  if (options.part >= lease.manifests.size()) {
    return util::invalid("part is {}, expected less than {}", options.part, lease.manifests.size());
  }
  if (options.threads == 0 || options.threads > kMaxThreads) {
    return util::invalid("threads is {}, expected 1 to {}", options.threads, kMaxThreads);
  }
  if (options.begin_token > options.end_token) {
    return util::invalid("begin_token is {}, expected at most end_token, {}", options.begin_token,
                         options.end_token);
  }
  if (lease.match.tokens == 0) {
    return util::invalid("the lookup was a miss, so there is nothing to read");
  }
  if (lease.released) {
    return util::fail(ErrorCode::LeaseGone, "the hit was released");
  }
  return ReadPlan(lease, options);
}

Result<Wanted> ReadPlan::add(std::string_view name) {
  const Manifest& manifest = scope_.manifest;
  const uint64_t tokens = lease_.match.tokens;
  SC_ASSIGN(const uint32_t tensor, manifest.find_tensor(name));
  if (named_[tensor]) {
    return util::invalid("tensor {} is named twice", util::quote(name));
  }
  named_[tensor] = true;
  Wanted wanted{.tensor = tensor};
  if (!all_rows(manifest, tensor, tokens).empty()) {
    if (!has_tensor(lease_, part_, tensor)) {
      return util::invalid(
          "tensor {} isn't in this hit of {} tokens: it isn't due yet, or its writer left it out",
          util::quote(name), tokens);
    }
    const TensorSpec& spec = manifest.tensors()[tensor];
    wanted.rows = model::rows_of_hit(manifest, tensor, tokens);
    if (spec.role != Role::State) {
      wanted.rows = wanted.rows.clip(model::rows_of(spec, scope_.tokens));
    }
    SC_ASSIGN(wanted.row_values, model::row_values(manifest, tensor, tokens));
  }
  wanted_.push_back(wanted);
  total_bytes_ += bytes_of(wanted);
  return wanted;
}

std::vector<model::Range> ReadPlan::shares(uint64_t share_bytes) const {
  std::vector<model::Range> result;
  uint64_t bytes = 0;
  uint64_t earlier_bytes = 0;
  for (size_t index = 0; index < wanted_.size(); ++index) {
    if (result.empty() || (bytes >= std::max(share_bytes, earlier_bytes / kShareGrowthDivisor) &&
                           !wanted_[index].rows.empty())) {
      result.push_back({index, index});
      earlier_bytes += std::exchange(bytes, 0);
    }
    ++result.back().end;
    bytes += bytes_of(wanted_[index]);
  }
  return result;
}

ReadPlan::ReadPlan(const Lease& lease, const ReadOptions& options)
    : lease_(lease),
      part_(options.part),
      scope_{lease.id,
             lease.manifests[part_],
             {std::min(options.begin_token, lease.match.tokens),
              std::min(options.end_token, lease.match.tokens)}},
      named_(scope_.manifest.tensors().size()) {}

uint64_t ReadPlan::bytes_of(const Wanted& wanted) const {
  return wanted.rows.size() * wanted.row_values * size_of(scope_.manifest.tensors()[wanted.tensor].dtype);
}

}  // namespace statecache::client
