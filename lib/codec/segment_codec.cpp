#include "codec/segment_codec.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "codec/layout.h"
#include "codec/scalar.h"
#include "codec/transform.h"
#include "manifest/stored_size.h"

namespace statecache::codec {
namespace {

// Of two that are as large, the quicker comes first.
constexpr CacheQuantType kSmallestFirst[] = {Quant::Q4_0, Quant::Iq4Nl, Quant::Q4_1, Quant::Q5_0, Quant::Q5_1,
                                             Quant::Q8_0, Quant::F16,   Quant::BF16, Quant::F32};

// A trial goes in steps of about this many values, so a type that is far too coarse costs one step.
constexpr size_t kStepValues = 4096;

bool may_have_parameters(const TensorStorage& storage, Rows rows) {
  return storage.transform && rows.count >= model::kMinCenteredRows;
}

// Encodes one segment of finite values in one type after another, and measures what a read would give.
class Trials {
 public:
  Trials(const TensorStorage& storage, DType dtype, const void* input, Rows rows, void* output)
      : dtype_(dtype),
        input_(static_cast<const std::byte*>(input)),
        rows_(rows),
        output_(static_cast<std::byte*>(output)),
        step_rows_(std::clamp<size_t>(kStepValues / rows.values, 1, rows.count)),
        decoded_(step_rows_ * rows.values * size_of(dtype)) {
    if (may_have_parameters(storage, rows)) {
      parameters_ = ChannelTransform::fit(dtype, input, rows);
    }
    if (storage.transform) {
      transform_.emplace(rows.values, parameters_);
    }
    if (storage.max_error > 0) {
      ErrorSums whole;
      whole.add(dtype, input, input, rows.count * rows.values);
      allowed_error_ = whole.signal * storage.max_error * storage.max_error;
    }
  }

  size_t bytes_as(CacheQuantType type) const {
    return (is_transformed(type) ? parameters_.size() : 0) + rows_.count * type.row_bytes(rows_.values);
  }

  std::optional<Encoded> run(CacheQuantType type) {
    Encoded encoded{.type = type, .bytes = bytes_as(type)};
    std::byte* stored = output_;
    if (is_transformed(type)) {
      encoded.transform = parameters_.empty() ? Transform::Rotated : Transform::Centered;
      stored = std::copy(parameters_.begin(), parameters_.end(), stored);
    }
    ErrorSums sums;
    for (size_t row = 0; row < rows_.count; row += step_rows_) {
      const Rows step{std::min(step_rows_, rows_.count - row), rows_.values};
      const std::byte* original = input_ + row * step.values * size_of(dtype_);
      if (!round_trip(type, original, step, stored + row * type.row_bytes(step.values))) {
        return std::nullopt;
      }
      sums.add(dtype_, original, decoded_.data(), step.count * step.values);
      if (allowed_error_ && sums.error > *allowed_error_) {
        return std::nullopt;
      }
    }
    encoded.error = sums.relative_rms();
    return encoded;
  }

 private:
  bool is_transformed(CacheQuantType type) const { return transform_ && type.group_values() > 1; }

  bool round_trip(CacheQuantType type, const std::byte* original, Rows step, std::byte* stored) {
    if (is_transformed(type)) {
      if (!transform_->encode(type, dtype_, original, step.count, stored)) {
        return false;
      }
      transform_->decode(type, stored, step.count, dtype_, decoded_.data());
    } else {
      if (!encode(type, dtype_, original, step, stored)) {
        return false;
      }
      decode(type, stored, step, dtype_, decoded_.data());
    }
    return all_finite(dtype_, decoded_.data(), step.count * step.values);
  }

  DType dtype_;
  const std::byte* input_;
  Rows rows_;
  std::byte* output_;
  size_t step_rows_;
  std::vector<std::byte> decoded_;
  std::vector<std::byte> parameters_;
  std::optional<ChannelTransform> transform_;
  std::optional<long double> allowed_error_;
};

Encoded smallest_within_bound(Trials& trials, CacheQuantType least, size_t exact_bytes) {
  for (const CacheQuantType type : kSmallestFirst) {
    const bool is_allowed = type.row_bytes(kGroupValues) >= least.row_bytes(kGroupValues);
    if (is_allowed && trials.bytes_as(type) < exact_bytes) {
      if (const auto encoded = trials.run(type)) {
        return *encoded;
      }
    }
  }
  return {.error = 0.0};
}

}  // namespace

size_t most_encoded_bytes(const TensorStorage& storage, DType dtype, Rows rows) {
  if (!storage.type) {
    return 0;
  }
  if (storage.max_error > 0) {
    return rows.count * rows.values * size_of(dtype);
  }
  const Transform most = may_have_parameters(storage, rows) ? Transform::Centered : Transform::None;
  return model::parameter_bytes(most, rows.values) + rows.count * storage.type->row_bytes(rows.values);
}

Encoded encode_segment(const TensorStorage& storage, DType dtype, const void* input, Rows rows,
                       void* output) {
  const size_t count = rows.count * rows.values;
  if (!storage.type || count == 0) {
    return {};
  }
  const CacheQuantType type = *storage.type;
  if (storage.transform || storage.max_error > 0) {
    if (!all_finite(dtype, input, count)) {
      return {};
    }
    Trials trials(storage, dtype, input, rows, output);
    return storage.max_error > 0 ? smallest_within_bound(trials, type, count * size_of(dtype))
                                 : trials.run(type).value_or(Encoded{});
  }
  if (storage.allows_overflow) {
    convert(dtype, input, count, DType::F16, output);
  } else if (!encode(type, dtype, input, rows, output)) {
    return {};
  }
  return {.type = type, .bytes = rows.count * type.row_bytes(rows.values)};
}

void decode_segment(const Encoded& encoded, const void* input, Rows rows, DType dtype, void* output) {
  const CacheQuantType type = encoded.type.value();
  if (encoded.transform == Transform::None) {
    decode(type, input, rows, dtype, output);
    return;
  }
  const std::span parameters(static_cast<const std::byte*>(input),
                             model::parameter_bytes(encoded.transform, rows.values));
  ChannelTransform(rows.values, parameters)
      .decode(type, parameters.data() + parameters.size(), rows.count, dtype, output);
}

void ErrorSums::add(DType dtype, const void* original, const void* decoded, size_t count) {
  const auto* left = static_cast<const std::byte*>(original);
  const auto* right = static_cast<const std::byte*>(decoded);
  if (dtype == DType::F64) {
    for (size_t at = 0; at < count * sizeof(double); at += sizeof(double)) {
      const long double value = read_unaligned<double>(left + at);
      const long double difference = value - read_unaligned<double>(right + at);
      signal += value * value;
      error += difference * difference;
    }
    return;
  }
  // Sums in lanes, which the compiler turns into vectors.
  constexpr size_t kLanes = 8;
  constexpr size_t kStaged = 1024;
  double signals[kLanes] = {};
  double errors[kLanes] = {};
  float values[kStaged];
  float others[kStaged];
  for (size_t first = 0; first < count; first += kStaged) {
    size_t run = std::min(kStaged, count - first);
    convert(dtype, left + first * size_of(dtype), run, DType::F32, values);
    convert(dtype, right + first * size_of(dtype), run, DType::F32, others);
    for (; run % kLanes != 0; ++run) {
      values[run] = others[run] = 0;
    }
    for (size_t at = 0; at < run; at += kLanes) {
      for (size_t lane = 0; lane < kLanes; ++lane) {
        const double value = values[at + lane];
        const double difference = value - others[at + lane];
        signals[lane] += value * value;
        errors[lane] += difference * difference;
      }
    }
  }
  for (size_t lane = 0; lane < kLanes; ++lane) {
    signal += signals[lane];
    error += errors[lane];
  }
}

double ErrorSums::relative_rms() const {
  return signal > 0 ? static_cast<double>(std::sqrt(error / signal)) : 0;
}

}  // namespace statecache::codec
