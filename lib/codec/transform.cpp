#include "codec/transform.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "codec/float_environment.h"
#include "codec/layout.h"

namespace statecache::codec {
namespace {

// Values pass through a buffer of this size, which stays in the first-level cache.
constexpr size_t kStagedValues = 1024;
constexpr size_t kLanes = 8;  // loops of a fixed length become vector code
constexpr double kMeanBits = 16;
constexpr float kZeros[kStagedValues] = {};

size_t padded(size_t values) {
  return groups_in(values) * kGroupValues;
}

}  // namespace

ChannelTransform::ChannelTransform(size_t values, std::span<const std::byte> parameters,
                                   const KernelSet& kernels)
    : kernels_(&kernels), values_(values) {
  if (!parameters.empty()) {
    means_.resize(padded(values));
    convert(DType::BF16, parameters.data(), values, DType::F32, means_.data());
  }
}

std::vector<std::byte> ChannelTransform::fit(DType dtype, const void* input, Rows rows) {
  const DefaultFloatEnvironment environment;
  const size_t width = padded(rows.values);
  std::vector<float> row(width);
  std::vector<double> sums(width);
  double squares[kLanes] = {};
  for (size_t index = 0; index < rows.count; ++index) {
    convert(dtype, static_cast<const std::byte*>(input) + index * rows.values * size_of(dtype), rows.values,
            DType::F32, row.data());
    for (size_t first = 0; first < width; first += kLanes) {
      for (size_t lane = 0; lane < kLanes; ++lane) {
        const double value = row[first + lane];
        sums[first + lane] += value;
        squares[lane] += value * value;
      }
    }
  }
  double energy = 0;
  for (const double part : squares) {
    energy += part;
  }
  const auto count = static_cast<double>(rows.count);
  double centered_energy = energy;
  for (double& sum : sums) {
    centered_energy -= sum * sum / count;
    sum /= count;
  }
  // One more bit a value would divide the squared error by four, so the means must do better for theirs.
  if (!(centered_energy * std::pow(4.0, kMeanBits / count) < energy)) {
    return {};
  }
  std::vector<std::byte> means(rows.values * size_of(DType::BF16));
  convert(DType::F64, sums.data(), rows.values, DType::BF16, means.data());
  return means;
}

const float* ChannelTransform::means_from(size_t value) const {
  return means_.empty() ? kZeros : means_.data() + value;
}

bool ChannelTransform::encode(CacheQuantType type, DType dtype, const void* input, size_t rows,
                              void* output) const {
  const DefaultFloatEnvironment environment;
  const auto* from = static_cast<const std::byte*>(input);
  auto* to = static_cast<std::byte*>(output);
  alignas(64) float staged[kStagedValues];
  alignas(64) std::byte rotated[kStagedValues * sizeof(float)];
  for (size_t row = 0; row < rows; ++row) {
    for (size_t first = 0; first < values_; first += kStagedValues) {
      const size_t run = std::min(kStagedValues, values_ - first);
      const size_t groups = groups_in(run);
      if (dtype == DType::F32) {
        std::memcpy(staged, from, run * sizeof(float));
      } else {
        kernels_->convert(dtype, from, run, DType::F32, reinterpret_cast<std::byte*>(staged));
      }
      std::fill(staged + run, staged + padded(run), 0.0F);
      const float* means = means_from(first);
      for (size_t at = 0; at < groups * kGroupValues; at += kLanes) {
        for (size_t lane = 0; lane < kLanes; ++lane) {
          staged[at + lane] -= means[at + lane];
        }
      }
      kernels_->rotate_groups(staged, groups, kZeros, DType::F32, rotated);
      if (!kernels_->encode_groups(type, DType::F32, rotated, groups, to)) {
        return false;
      }
      from += run * size_of(dtype);
      to += groups * type.group_bytes();
    }
  }
  return true;
}

void ChannelTransform::decode(CacheQuantType type, const void* input, size_t rows, DType dtype,
                              void* output) const {
  const DefaultFloatEnvironment environment;
  const auto* from = static_cast<const std::byte*>(input);
  auto* to = static_cast<std::byte*>(output);
  alignas(64) float staged[kStagedValues];
  for (size_t row = 0; row < rows; ++row) {
    for (size_t first = 0; first < values_; first += kStagedValues) {
      const size_t run = std::min(kStagedValues, values_ - first);
      const size_t groups = groups_in(run);
      const size_t whole = run - run % kGroupValues;
      kernels_->decode_groups(type, from, groups, DType::F32, reinterpret_cast<std::byte*>(staged));
      kernels_->rotate_groups(staged, whole / kGroupValues, means_from(first), dtype, to);
      if (whole < run) {
        std::byte last[kGroupValues * size_of(DType::F64)];
        kernels_->rotate_groups(staged + whole, 1, means_from(first + whole), dtype, last);
        std::memcpy(to + whole * size_of(dtype), last, (run - whole) * size_of(dtype));
      }
      from += groups * type.group_bytes();
      to += run * size_of(dtype);
    }
  }
}

}  // namespace statecache::codec
