#include "manifest/geometry.h"

#include <numeric>
#include <set>
#include <vector>

#include "manifest/limits.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache::model {
namespace {

using Kind = StateTensorDimension::Kind;

// Bounds the search among tensors that each have several Rem axes.
constexpr size_t kMaxGapChecks = 1 << 22;

// The lengths at which a state tensor is empty or not yet due: those below `from`, and the multiples of
// any of `periods`.
struct Gaps {
  uint64_t from = 1;
  std::vector<uint64_t> periods;  // ascending

  auto operator<=>(const Gaps&) const = default;
};

Gaps gaps_of(const TensorSpec& tensor) {
  Gaps gaps{std::max<uint64_t>(1, tensor.due_at_tokens)};
  for (const StateTensorDimension axis : tensor.shape) {
    if (axis.kind() == Kind::PrefixTokensDiv) {
      gaps.from = std::max<uint64_t>(gaps.from, axis.n());
    } else if (axis.kind() == Kind::PrefixTokensRem) {
      gaps.periods.push_back(axis.n());
    }
  }
  std::sort(gaps.periods.begin(), gaps.periods.end());
  return gaps;
}

// Returns `tokens` if every tensor has a gap there. Otherwise it returns a shorter length, and skips no
// common gap on the way, unless it is told to look at each tensor's first period only.
uint64_t step_to_common_gap(const std::set<Gaps>& tensors, uint64_t tokens, bool first_period_only) {
  uint64_t candidate = tokens;
  uint64_t common_period = 1;
  uint64_t fewer_due_at = 0;
  for (const Gaps& gaps : tensors) {
    if (tokens < gaps.from) {
      continue;
    }
    fewer_due_at = std::max(fewer_due_at, gaps.from - 1);
    if (gaps.periods.size() > 1 && !first_period_only) {
      uint64_t latest = 0;
      for (const uint64_t period : gaps.periods) {
        latest = std::max(latest, tokens - tokens % period);
      }
      candidate = std::min(candidate, latest);
    } else if (const uint64_t factor = gaps.periods[0] / std::gcd(common_period, gaps.periods[0]);
               factor <= tokens / common_period) {
      common_period *= factor;
    } else {
      candidate = 0;
    }
  }
  return std::max(fewer_due_at, std::min(candidate, tokens - tokens % common_period));
}

bool is_empty(const TensorSpec& tensor, uint32_t batch, uint64_t tokens) {
  return std::any_of(tensor.shape.begin(), tensor.shape.end(),
                     [&](StateTensorDimension axis) { return axis.extent(batch, tokens) == 0; });
}

}  // namespace

size_t token_axis(const TensorSpec& tensor) {
  const auto found = std::find_if(tensor.shape.begin(), tensor.shape.end(),
                                  [](StateTensorDimension axis) { return is_token_axis(axis.kind()); });
  return static_cast<size_t>(found - tensor.shape.begin());
}

Range rows_of(const TensorSpec& tensor, Range tokens) {
  const uint32_t tokens_per_row = tensor.shape[token_axis(tensor)].n();
  return {tokens.begin / tokens_per_row, tokens.end / tokens_per_row};
}

Range rows_of_hit(const Manifest& manifest, uint32_t tensor, uint64_t tokens) {
  const TensorSpec& spec = manifest.tensors()[tensor];
  if (spec.role == Role::State) {
    return tokens < spec.due_at_tokens || is_empty(spec, manifest.batch(), tokens) ? Range{} : Range{0, 1};
  }
  if (spec.window > 0) {
    return {tokens - std::min<uint64_t>(tokens, spec.window - 1), tokens};
  }
  return rows_of(spec, {0, tokens});
}

Result<uint64_t> row_values(const Manifest& manifest, uint32_t tensor, uint64_t tokens) {
  const TensorSpec& spec = manifest.tensors()[tensor];
  const bool is_state = spec.role == Role::State;
  if (is_state && is_empty(spec, manifest.batch(), tokens)) {
    return uint64_t{0};
  }
  uint64_t bytes = size_of(spec.dtype);
  uint64_t values = 1;
  for (const StateTensorDimension axis : spec.shape) {
    const uint64_t extent = std::max<uint64_t>(1, axis.extent(manifest.batch(), tokens));
    if (__builtin_mul_overflow(bytes, extent, &bytes) || bytes > kMaxTensorBytes) {
      return util::invalid("at {} tokens the size of tensor {} overflows the limit of {}", tokens,
                           util::quote(spec.name), util::format_bytes(kMaxTensorBytes));
    }
    if (is_state || !is_token_axis(axis.kind())) {
      values *= extent;
    }
  }
  return values;
}

uint64_t last_length_without_checkpoint(const Manifest& manifest, uint64_t tokens) {
  std::set<Gaps> periodic;
  for (const TensorSpec& tensor : manifest.tensors()) {
    if (tensor.role != Role::State) {
      continue;
    }
    Gaps gaps = gaps_of(tensor);
    if (gaps.periods.empty()) {
      tokens = std::min(tokens, gaps.from - 1);
    } else {
      periodic.insert(std::move(gaps));
    }
  }
  // Past the bound the answer is still a length without a checkpoint, if perhaps not the greatest.
  for (size_t checks = 0; tokens > 0; checks += periodic.size()) {
    const uint64_t next = step_to_common_gap(periodic, tokens, checks > kMaxGapChecks);
    if (next == tokens) {
      break;
    }
    tokens = next;
  }
  return tokens;
}

}  // namespace statecache::model
