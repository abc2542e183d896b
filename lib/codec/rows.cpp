#include "codec/rows.h"

#include <algorithm>
#include <cstring>

#include "codec/float_environment.h"
#include "codec/layout.h"

namespace statecache::codec {
namespace {

// Rows that need padding pass through a buffer of this many groups. It stays in the first-level cache,
// and lets one kernel call cover many short rows.
constexpr size_t kStagedGroups = 64;

// Walks through rows in runs that stop at the end of a row or of the staging buffer.
class RunCursor {
 public:
  explicit RunCursor(size_t row_values) : row_values_(row_values), left_in_row_(row_values) {}

  // The next run's count of values, without padding. `room` is whole groups.
  size_t take(size_t room) {
    const size_t run = std::min(left_in_row_, room);
    left_in_row_ = run == left_in_row_ ? row_values_ : left_in_row_ - run;
    return run;
  }

 private:
  size_t row_values_;
  size_t left_in_row_;
};

template <DType kDType>
bool encode_padded(const KernelSet& kernels, CacheQuantType type, const std::byte* input, Rows rows,
                   std::byte* output) {
  constexpr size_t kWidth = size_of(kDType);
  alignas(64) std::byte staged[kStagedGroups * kGroupValues * kWidth];
  RunCursor cursor(rows.values);
  for (size_t groups_left = rows.count * groups_in(rows.values); groups_left > 0;) {
    const size_t groups = std::min(groups_left, kStagedGroups);
    for (size_t group = 0; group < groups;) {
      const size_t run = cursor.take((groups - group) * kGroupValues);
      std::byte* start = staged + group * kGroupValues * kWidth;
      group += groups_in(run);
      // Filling the whole last group first makes a loop of fixed length.
      std::byte* last_group = staged + (group - 1) * kGroupValues * kWidth;
      for (size_t i = 0; i < kGroupValues; ++i) {
        std::memcpy(last_group + i * kWidth, input + (run - 1) * kWidth, kWidth);
      }
      input += run * kWidth;
      std::copy(input - run * kWidth, input, start);
    }
    if (!kernels.encode_groups(type, kDType, staged, groups, output)) {
      return false;
    }
    output += groups * type.group_bytes();
    groups_left -= groups;
  }
  return true;
}

void decode_padded(const KernelSet& kernels, CacheQuantType type, const std::byte* input, Rows rows,
                   DType dtype, std::byte* output) {
  const size_t width = size_of(dtype);
  alignas(64) std::byte staged[kStagedGroups * kGroupValues * size_of(DType::F64)];
  RunCursor cursor(rows.values);
  for (size_t groups_left = rows.count * groups_in(rows.values); groups_left > 0;) {
    const size_t groups = std::min(groups_left, kStagedGroups);
    kernels.decode_groups(type, input, groups, dtype, staged);
    for (size_t group = 0; group < groups;) {
      const size_t run = cursor.take((groups - group) * kGroupValues);
      output = std::copy_n(staged + group * kGroupValues * width, run * width, output);
      group += groups_in(run);
    }
    input += groups * type.group_bytes();
    groups_left -= groups;
  }
}

}  // namespace

bool Codec::encode(CacheQuantType type, DType dtype, const void* input, Rows rows, void* output) const {
  if (type.group_values() == 1) {
    return convert(dtype, input, rows.count * rows.values, dtype_of(type), output);
  }
  const auto* from = static_cast<const std::byte*>(input);
  auto* to = static_cast<std::byte*>(output);
  const DefaultFloatEnvironment environment;
  if (rows.values % kGroupValues == 0) {
    return kernels_->encode_groups(type, dtype, from, rows.count * groups_in(rows.values), to);
  }
  return with_float_dtype(dtype,
                          [&](auto in) { return encode_padded<in.value>(*kernels_, type, from, rows, to); });
}

void Codec::decode(CacheQuantType type, const void* input, Rows rows, DType dtype, void* output) const {
  if (type.group_values() == 1) {
    convert(dtype_of(type), input, rows.count * rows.values, dtype, output);
    return;
  }
  const auto* from = static_cast<const std::byte*>(input);
  auto* to = static_cast<std::byte*>(output);
  const DefaultFloatEnvironment environment;
  if (rows.values % kGroupValues == 0) {
    kernels_->decode_groups(type, from, rows.count * groups_in(rows.values), dtype, to);
  } else {
    decode_padded(*kernels_, type, from, rows, dtype, to);
  }
}

bool Codec::convert(DType from, const void* input, size_t count, DType to, void* output) const {
  const auto* source = static_cast<const std::byte*>(input);
  auto* target = static_cast<std::byte*>(output);
  if (from == to) {
    std::copy_n(source, count * size_of(from), target);
    return true;
  }
  const DefaultFloatEnvironment environment;
  return kernels_->convert(from, source, count, to, target);
}

bool Codec::all_finite(DType dtype, const void* input, size_t count) const {
  const DefaultFloatEnvironment environment;
  return kernels_->all_finite(dtype, static_cast<const std::byte*>(input), count);
}

}  // namespace statecache::codec
