// Copies between packed rows and a view.
#include <cstdlib>
#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "client/layout.h"

namespace statecache::client {
namespace {

// The distances, in bytes, between the rows of a tile and between the values of each.
struct Steps {
  int64_t row = 0;
  int64_t value = 0;
};

// Some rows of one page, by some values along a row's innermost axis.
struct Tile {
  int64_t rows = 0;
  int64_t values = 0;
  int64_t element_bytes = 0;
};

template <size_t kBytes>
void copy_elements(std::byte* to, Steps to_steps, const std::byte* from, Steps from_steps, Tile tile) {
  // The inner loop follows the smaller step of the two sides together, which suits transposed views.
  if (tile.rows > 1 && std::abs(to_steps.row) + std::abs(from_steps.row) <
                           std::abs(to_steps.value) + std::abs(from_steps.value)) {
    std::swap(to_steps.row, to_steps.value);
    std::swap(from_steps.row, from_steps.value);
    std::swap(tile.rows, tile.values);
  }
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t value = 0; value < tile.values; ++value) {
      std::memcpy(to + row * to_steps.row + value * to_steps.value,
                  from + row * from_steps.row + value * from_steps.value, kBytes);
    }
  }
}

void copy_tile(std::byte* to, Steps to_steps, const std::byte* from, Steps from_steps, Tile tile) {
  if (to_steps.value == tile.element_bytes && from_steps.value == tile.element_bytes) {
    const int64_t run_bytes = tile.values * tile.element_bytes;
    if (to_steps.row == run_bytes && from_steps.row == run_bytes) {
      std::memcpy(to, from, static_cast<size_t>(run_bytes * tile.rows));
      return;
    }
    for (int64_t row = 0; row < tile.rows; ++row) {
      std::memcpy(to + row * to_steps.row, from + row * from_steps.row, static_cast<size_t>(run_bytes));
    }
    return;
  }
  switch (tile.element_bytes) {
    case 1:
      return copy_elements<1>(to, to_steps, from, from_steps, tile);
    case 2:
      return copy_elements<2>(to, to_steps, from, from_steps, tile);
    case 4:
      return copy_elements<4>(to, to_steps, from, from_steps, tile);
    default:
      return copy_elements<8>(to, to_steps, from, from_steps, tile);
  }
}

#if defined(__SSE2__)

constexpr int64_t kVectorBytes = sizeof(__m128i);
constexpr int64_t kLineBytes = 64;

void stream_vector(std::byte* to, const std::byte* from) {
  _mm_stream_si128(reinterpret_cast<__m128i*>(to), _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

void stream_vectors(std::byte* to, int64_t to_step, const std::byte* from, int64_t from_step, int64_t rows,
                    int64_t run_bytes) {
  for (int64_t row = 0; row < rows; ++row) {
#pragma GCC unroll 4
    for (int64_t at = 0; at < run_bytes; at += kVectorBytes) {
      stream_vector(to + row * to_step + at, from + row * from_step + at);
    }
  }
}

// With one store for each cache line, more lines are under way at a time.
[[gnu::target("avx512f")]] void stream_lines(std::byte* to, int64_t to_step, const std::byte* from,
                                             int64_t from_step, int64_t rows, int64_t run_bytes) {
  for (int64_t row = 0; row < rows; ++row) {
    std::byte* output = to + row * to_step;
    const std::byte* input = from + row * from_step;
    for (int64_t at = 0; at < run_bytes;) {
      if (reinterpret_cast<uintptr_t>(output + at) % kLineBytes == 0 && at + kLineBytes <= run_bytes) {
        _mm512_stream_si512(reinterpret_cast<__m512i*>(output + at), _mm512_loadu_si512(input + at));
        at += kLineBytes;
      } else {
        stream_vector(output + at, input + at);
        at += kVectorBytes;
      }
    }
  }
}

// False, with nothing copied, where streaming stores can't be used or would fill few whole cache lines.
bool stream_tile(std::byte* to, Steps to_steps, const std::byte* from, Steps from_steps, Tile tile) {
  constexpr int64_t kMinUnalignedBytes = 1024;
  const int64_t run_bytes = tile.values * tile.element_bytes;
  const int64_t unbroken_bytes = to_steps.row == run_bytes ? run_bytes * tile.rows : run_bytes;
  const uintptr_t alignment =
      reinterpret_cast<uintptr_t>(to) | static_cast<uintptr_t>(to_steps.row | run_bytes);
  if (to_steps.value != tile.element_bytes ||
      alignment % (unbroken_bytes >= kMinUnalignedBytes ? kVectorBytes : kLineBytes) != 0) {
    return false;
  }
  const auto stream = __builtin_cpu_supports("avx512f") ? stream_lines : stream_vectors;
  stream(to, to_steps.row, from, from_steps.row, tile.rows, run_bytes);
  return true;
}

// Streaming stores aren't ordered with the stores that tell another thread of them.
void finish_streaming() {
  _mm_sfence();
}

#else

bool stream_tile(std::byte*, Steps, const std::byte*, Steps, Tile) {
  return false;
}

void finish_streaming() {}

#endif

}  // namespace

// Calls copy(memory, its steps, offset in the packed region, its steps, tile). Rows are the inner loop, so
// that a view with heads before tokens is visited in the order of its addresses.
template <class Copy>
void Layout::for_each_tile(const Region& region, const Copy& copy) const {
  const auto element_bytes = static_cast<int64_t>(size_of(dtype_));
  const Steps packed_steps{static_cast<int64_t>(region.values.size()) * element_bytes, element_bytes};
  const Axis& inner = axes_.back();
  for (uint64_t value = region.values.begin; value < region.values.end;) {
    const uint64_t values = std::min(inner.extent - value % inner.extent, region.values.end - value);
    int64_t value_offset = 0;
    uint64_t index = value;
    for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
      value_offset += static_cast<int64_t>(index % axis->extent) * axis->stride_bytes;
      index /= axis->extent;
    }
    for (uint64_t row = region.rows.begin; row < region.rows.end;) {
      uint64_t position = row - rows_.begin;
      uint64_t rows = region.rows.end - row;
      int64_t offset = value_offset;
      if (page_rows_ != 0) {
        offset += pages_[position / page_rows_] * page_stride_bytes_;
        position %= page_rows_;
        rows = std::min(rows, page_rows_ - position);
      }
      offset += static_cast<int64_t>(position) * row_stride_bytes_;
      const int64_t packed_offset = static_cast<int64_t>(row - region.rows.begin) * packed_steps.row +
                                    static_cast<int64_t>(value - region.values.begin) * element_bytes;
      copy(data_ + offset, Steps{row_stride_bytes_, inner.stride_bytes}, packed_offset, packed_steps,
           Tile{static_cast<int64_t>(rows), static_cast<int64_t>(values), element_bytes});
      row += rows;
    }
    value += values;
  }
}

uint64_t Layout::row_bytes() const {
  uint64_t bytes = size_of(dtype_);
  for (const Axis& axis : axes_) {
    bytes *= axis.extent;
  }
  return bytes;
}

void Layout::gather(const Region& region, std::byte* packed) const {
  for_each_tile(region, [&](const std::byte* memory, Steps steps, int64_t offset, Steps packed_steps,
                            Tile tile) { copy_tile(packed + offset, packed_steps, memory, steps, tile); });
}

void Layout::scatter(const Region& region, const std::byte* packed, Stores stores) const {
  for_each_tile(region, [&](std::byte* memory, Steps steps, int64_t offset, Steps packed_steps, Tile tile) {
    if (stores == Stores::Cached || !stream_tile(memory, steps, packed + offset, packed_steps, tile)) {
      copy_tile(memory, steps, packed + offset, packed_steps, tile);
    }
  });
  if (stores == Stores::Streaming) {
    finish_streaming();
  }
}

}  // namespace statecache::client
