// The payload of a prefix, and its peak over a request.
#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>

#include "manifest/geometry.h"
#include "manifest/stored_size.h"
#include "statecache/manifest.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache {
namespace {

using Kind = StateTensorDimension::Kind;

// Products stop at kOverflow, so that neither the next product nor a sum over all tensors can wrap.
using Wide = __uint128_t;
constexpr Wide kOverflow = Wide{1} << 64U;

// Bounds the search for a peak, which several large coprime Rem axes can make as hard as they like.
constexpr uint64_t kMaxPeakEvaluations = 1 << 22;

enum class Measure : uint8_t { Raw, Stored };

// Prefix lengths, both ends included.
struct Lengths {
  uint64_t first = 0;
  uint64_t last = 0;
};

Wide times(Wide product, uint64_t factor) {
  return std::min(product * factor, kOverflow);
}

// No length in the range gives the tensor more bytes than this. It is exact for a single length.
Wide most_bytes(const TensorSpec& tensor, const Manifest& manifest, Lengths lengths, Measure measure) {
  if (lengths.last < tensor.due_at_tokens) {
    return 0;
  }
  uint64_t rows = 1;
  Wide values = 1;
  for (const StateTensorDimension axis : tensor.shape) {
    const bool wraps =
        axis.kind() == Kind::PrefixTokensRem && lengths.first / axis.n() != lengths.last / axis.n();
    const uint64_t extent = wraps ? axis.n() - 1 : axis.extent(manifest.batch(), lengths.last);
    if (tensor.role != Role::State && model::is_token_axis(axis.kind())) {
      rows = tensor.window > 0 ? std::min<uint64_t>(extent, tensor.window - 1) : extent;
    } else {
      values = times(values, extent);
    }
  }
  const auto type = model::nominal_type(tensor);
  if (measure == Measure::Raw || !type) {
    return times(times(values, size_of(tensor.dtype)), rows);
  }
  const Wide groups = (values + type->group_values() - 1) / type->group_values();
  // Rows too wide for 64 bits have no parameters.
  const auto width = static_cast<uint64_t>(std::min(values, kOverflow - 1));
  const Wide parameters = times(model::centered_segments(tensor, manifest.block_tokens(), rows, width),
                                model::parameter_bytes(Transform::Centered, width));
  return times(times(groups, type->group_bytes()), rows) + parameters +
         (rows > 0 ? model::first_row_bytes(tensor, width) : 0);
}

// Branch and bound over the lengths. Only Rem axes make a size fall as the prefix grows.
class PeakSearch {
 public:
  PeakSearch(const Manifest& manifest, Lengths lengths) : manifest_(manifest), lengths_(lengths) {
    // Layers repeat a few kinds of tensor, and each kind is evaluated once.
    const auto kind_of = [](const TensorSpec& tensor) {
      return std::tuple(tensor.shape, tensor.role == Role::State, tensor.dtype, tensor.window,
                        tensor.due_at_tokens, tensor.storage.transform, tensor.storage.max_error,
                        tensor.storage.type ? tensor.storage.type->to_u8() : CacheQuantType::kCount);
    };
    std::map<decltype(kind_of(TensorSpec())), size_t> term_by_kind;
    for (const TensorSpec& tensor : manifest.tensors()) {
      const auto [entry, is_new] = term_by_kind.emplace(kind_of(tensor), terms_.size());
      if (is_new) {
        terms_.push_back({&tensor, 0});
        widen_period(tensor);
      }
      ++terms_[entry->second].count;
    }
    // One period later every Rem axis is the same and no other is shorter, so the last period has the peak.
    if (period_ <= lengths_.last - lengths_.first) {
      lengths_.first = lengths_.last - static_cast<uint64_t>(period_) + 1;
    }
  }

  Result<uint64_t> peak_bytes(Measure measure) {
    Wide peak = 0;
    // The length at which all Rem axes are full is the best first guess.
    if (const Wide aligned = (Wide{lengths_.last} + 1) / period_ * period_;
        period_ < kOverflow && aligned > lengths_.first) {
      const auto length = static_cast<uint64_t>(aligned - 1);
      peak = total({length, length}, measure);
    }
    std::vector<Lengths> pending = {lengths_};
    for (uint64_t evaluations = 0; !pending.empty() && peak < kOverflow; evaluations += terms_.size()) {
      if (evaluations > kMaxPeakEvaluations) {
        return util::invalid(
            "the manifest's prefix_tokens_rem axes are too irregular to find their peak over {} lengths; "
            "ask for fewer predictions",
            lengths_.last - lengths_.first + 1);
      }
      const Lengths range = pending.back();
      pending.pop_back();
      const Wide bound = total(range, measure);
      if (bound <= peak) {
        continue;
      }
      peak = std::max(peak, total({range.last, range.last}, measure));
      if (bound > peak) {
        const uint64_t middle = std::midpoint(range.first, range.last);
        pending.push_back({range.first, middle});
        pending.push_back({middle + 1, range.last});
      }
    }
    if (peak >= kOverflow) {
      return overflow(measure);
    }
    return static_cast<uint64_t>(peak);
  }

 private:
  struct Term {
    const TensorSpec* tensor = nullptr;
    uint64_t count = 0;
  };

  void widen_period(const TensorSpec& tensor) {
    for (const StateTensorDimension axis : tensor.shape) {
      if (axis.kind() == Kind::PrefixTokensRem) {
        period_ = times(period_, axis.n() / std::gcd(static_cast<uint32_t>(period_ % axis.n()), axis.n()));
      }
    }
  }

  Wide total(Lengths lengths, Measure measure) const {
    Wide sum = 0;
    for (const Term& term : terms_) {
      sum += most_bytes(*term.tensor, manifest_, lengths, measure) * term.count;
    }
    return sum;
  }

  Error overflow(Measure measure) const {
    const auto largest =
        std::max_element(terms_.begin(), terms_.end(), [&](const Term& left, const Term& right) {
          return most_bytes(*left.tensor, manifest_, lengths_, measure) <
                 most_bytes(*right.tensor, manifest_, lengths_, measure);
        });
    return util::invalid("the size overflows 64 bits by {} tokens; the largest tensor is {}", lengths_.last,
                         util::quote(largest->tensor->name));
  }

  const Manifest& manifest_;
  Lengths lengths_;
  std::vector<Term> terms_;
  Wide period_ = 1;  // the least common multiple of the Rem axes' numbers
};

Result<PayloadSize> peak_over(const Manifest& manifest, Lengths lengths) {
  PeakSearch search(manifest, lengths);
  PayloadSize peak;
  SC_ASSIGN(peak.raw_bytes, search.peak_bytes(Measure::Raw));
  SC_ASSIGN(peak.stored_bytes, search.peak_bytes(Measure::Stored));
  return peak;
}

}  // namespace

Result<PayloadSize> Manifest::size(uint64_t tokens) const {
  return peak_over(*this, {tokens, tokens});
}

Result<PayloadSize> Manifest::peak_size(const CaptureRequestShape& request) const {
  if (const auto valid = request.validate(); !valid) {
    return util::invalid("{}", valid.error().message);
  }
  if (request.batch != batch()) {
    return util::invalid("the request has batch {}, but the manifest has batch {}", request.batch, batch());
  }
  uint64_t last = 0;
  if (__builtin_add_overflow(request.prompt_tokens, request.max_predictions - 1, &last)) {
    return util::invalid("prompt_tokens {} with max_predictions {} overflows 64 bits", request.prompt_tokens,
                         request.max_predictions);
  }
  return peak_over(*this, {request.prompt_tokens, last});
}

}  // namespace statecache
