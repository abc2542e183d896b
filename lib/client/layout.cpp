// Checks views.
#include "client/layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>

#include "manifest/limits.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::client {
namespace {

constexpr size_t kNoAxis = SIZE_MAX;
// How far an element may lie from the view's first. No address space is larger.
constexpr uint64_t kMaxReachBytes = uint64_t{1} << 57;

template <class... Args>
Error bad_view(const TensorSpec& spec, fmt::format_string<Args...> format, Args&&... args) {
  return util::invalid("tensor {}: {}", util::quote(spec.name),
                       fmt::format(format, std::forward<Args>(args)...));
}

size_t token_axis_of(const TensorSpec& spec) {
  return spec.role == Role::State ? kNoAxis : model::token_axis(spec);
}

std::string shape_text(const Shape& shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

Status check_shape(const TensorSpec& spec, const Shape& shape, const Shape& expected) {
  if (shape.size() != expected.size()) {
    return bad_view(spec, "its rank is {}, expected {}, as in {}", shape.size(), expected.size(),
                    shape_text(expected));
  }
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (axis != token_axis_of(spec) && shape[axis] != expected[axis]) {
      return bad_view(spec, "axis {} of {} has extent {}, expected {}", axis, shape_text(shape), shape[axis],
                      expected[axis]);
    }
  }
  return {};
}

Result<std::vector<int64_t>> element_strides(const TensorSpec& spec, const Shape& shape,
                                             const std::vector<int64_t>& given) {
  if (!given.empty()) {
    if (given.size() != shape.size()) {
      return bad_view(spec, "it has {} strides, expected {} or none", given.size(), shape.size());
    }
    return given;
  }
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    if (__builtin_mul_overflow(stride, shape[axis], &stride)) {
      return bad_view(spec, "the size of {} overflows at axis {}", shape_text(shape), axis);
    }
  }
  return strides;
}

// Gives the part of the page table that the view's rows use.
Result<std::span<const uint32_t>> used_pages(const TensorSpec& spec, const Paging& paging, uint64_t rows,
                                             bool has_strides) {
  if (spec.role == Role::State) {
    return bad_view(spec, "it has paging, expected none for a state tensor");
  }
  if (!has_strides) {
    return bad_view(spec, "it has paging without strides, expected a stride for each axis");
  }
  if (paging.page_rows == 0) {
    return bad_view(spec, "page_rows is 0, expected at least 1");
  }
  const uint64_t needed = rows / paging.page_rows + (rows % paging.page_rows != 0 ? 1 : 0);
  if (paging.pages.size() < needed) {
    return bad_view(spec, "its page table has {} pages, expected {} for {} rows of {} a page",
                    paging.pages.size(), needed, rows, paging.page_rows);
  }
  return paging.pages.first(needed);
}

// Sums how far the axes of a view reach, so that no offset within it can overflow.
class Reach {
 public:
  explicit Reach(DType dtype) : element_bytes_(size_of(dtype)) {}

  // The stride in bytes, or nothing if that many steps of it go too far.
  std::optional<int64_t> add(int64_t stride, uint64_t steps) {
    if (steps == 0) {
      return 0;
    }
    int64_t stride_bytes = 0;
    uint64_t bytes = 0;
    if (__builtin_mul_overflow(stride, element_bytes_, &stride_bytes) || stride_bytes == INT64_MIN ||
        __builtin_mul_overflow(std::abs(stride_bytes), steps, &bytes) || bytes > left_bytes_) {
      return std::nullopt;
    }
    left_bytes_ -= bytes;
    return stride_bytes;
  }

 private:
  size_t element_bytes_;
  uint64_t left_bytes_ = kMaxReachBytes;
};

}  // namespace

model::Range all_rows(const Manifest& manifest, uint32_t tensor, uint64_t tokens) {
  const TensorSpec& spec = manifest.tensors()[tensor];
  const bool empty = std::ranges::any_of(spec.shape, [&](const StateTensorDimension& axis) {
    return axis.extent(manifest.batch(), tokens) == 0;
  });
  if (empty) {
    return {};
  }
  return spec.role == Role::State ? model::Range{0, 1} : model::rows_of(spec, {0, tokens});
}

// Leaves rows_ starting at 0.
template <class Memory>
Result<Layout> Layout::of_view(const TensorView<Memory>& view, const Manifest& manifest, uint32_t tensor,
                               uint64_t tokens) {
  constexpr bool kWritten = !std::is_const_v<Memory>;
  const TensorSpec& spec = manifest.tensors()[tensor];
  if (view.dtype > DType::U8) {
    return bad_view(spec, "its dtype is number {}, expected {}", static_cast<int>(view.dtype),
                    to_string(spec.dtype));
  }
  const bool converts = kWritten && is_float(spec.dtype);
  if (view.dtype != spec.dtype && !(converts && is_float(view.dtype))) {
    return bad_view(spec, "its dtype is {}, expected {}{}", to_string(view.dtype), to_string(spec.dtype),
                    converts ? " or another float dtype" : "");
  }
  SC_TRY(check_shape(spec, view.shape, manifest.shape(tensor, tokens)));
  if (spec.role == Role::State && view.first_row.value_or(0) != 0) {
    return bad_view(spec, "first_row is {}, expected none for a state tensor", *view.first_row);
  }
  if (view.first_row.value_or(0) > model::kMaxPromptTokens) {
    return bad_view(spec, "first_row is {}, expected at most {}", *view.first_row, model::kMaxPromptTokens);
  }

  Layout layout;
  layout.dtype_ = view.dtype;
  if (std::ranges::count(view.shape, 0) > 0) {
    return layout;
  }
  if (view.data == nullptr) {
    return bad_view(spec, "its data is null, expected memory for {}", shape_text(view.shape));
  }
  layout.data_ = static_cast<std::byte*>(const_cast<void*>(static_cast<const void*>(view.data)));
  const size_t token_axis = token_axis_of(spec);
  layout.rows_ = {0, token_axis == kNoAxis ? 1 : view.shape[token_axis]};
  if (layout.rows_.end > model::kMaxTensorBytes) {
    return bad_view(spec, "axis {} has extent {}, which overflows", token_axis, layout.rows_.end);
  }
  SC_ASSIGN(const std::vector<int64_t> strides, element_strides(spec, view.shape, view.strides));

  Reach reach(view.dtype);
  if (view.paging) {
    SC_ASSIGN(layout.pages_, used_pages(spec, *view.paging, layout.rows_.end, !view.strides.empty()));
    const auto stride_bytes = reach.add(view.paging->page_stride, std::ranges::max(layout.pages_));
    if (!stride_bytes) {
      return bad_view(spec, "page_stride {} overflows at page {}", view.paging->page_stride,
                      std::ranges::max(layout.pages_));
    }
    if (kWritten && view.paging->page_stride == 0 && layout.pages_.size() > 1) {
      return bad_view(spec, "page_stride is 0, expected pages that don't overlap");
    }
    layout.page_rows_ = view.paging->page_rows;
    layout.page_stride_bytes_ = *stride_bytes;
  }
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    const uint64_t extent = axis == token_axis && view.paging
                                ? std::min<uint64_t>(view.shape[axis], layout.page_rows_)
                                : view.shape[axis];
    const auto stride_bytes = reach.add(strides[axis], extent - 1);
    if (!stride_bytes) {
      return bad_view(spec, "axis {} overflows, with extent {} and stride {}", axis, extent, strides[axis]);
    }
    if (kWritten && extent > 1 && strides[axis] == 0) {
      return bad_view(spec, "axis {} has stride 0, expected elements that don't overlap", axis);
    }
    if (axis == token_axis) {
      layout.row_stride_bytes_ = *stride_bytes;
    } else if (extent > 1) {
      Axis next{extent, *stride_bytes};
      if (!layout.axes_.empty() &&
          layout.axes_.back().stride_bytes == *stride_bytes * static_cast<int64_t>(extent)) {
        next.extent *= layout.axes_.back().extent;
        layout.axes_.pop_back();
      }
      layout.axes_.push_back(next);
    }
  }
  if (layout.axes_.empty()) {
    layout.axes_.push_back({1, static_cast<int64_t>(size_of(view.dtype))});
  }
  return layout;
}

Result<Layout> Layout::of_source(const TensorSource& view, const Manifest& manifest, uint32_t tensor,
                                 uint64_t tokens) {
  SC_ASSIGN(Layout layout, of_view(view, manifest, tensor, tokens));
  const TensorSpec& spec = manifest.tensors()[tensor];
  const uint64_t count = layout.rows_.size();
  const uint64_t total = all_rows(manifest, tensor, tokens).end;
  if (count > total) {
    return bad_view(spec, "axis {} of {} has extent {}, expected at most {} for a prompt of {} tokens",
                    token_axis_of(spec), shape_text(view.shape), count, total, tokens);
  }
  const uint64_t first = view.first_row.value_or(total - count);
  if (first > total - count) {
    return bad_view(spec, "axis {} has {} rows from first_row {}, expected them to end by row {}",
                    token_axis_of(spec), count, first, total);
  }
  layout.rows_ = {first, first + count};
  return layout;
}

Result<Layout> Layout::of_buffer(const TensorBuffer& view, const Manifest& manifest, uint32_t tensor,
                                 uint64_t tokens, model::Range wanted) {
  SC_ASSIGN(Layout layout, of_view(view, manifest, tensor, tokens));
  const uint64_t first = view.first_row.value_or(wanted.begin);
  layout.rows_ = {first, first + layout.rows_.size()};
  if (!wanted.empty() && !layout.rows_.contains(wanted)) {
    const TensorSpec& spec = manifest.tensors()[tensor];
    return bad_view(spec, "axis {} has extent {} and holds rows {} to {}, expected room for rows {} to {}",
                    token_axis_of(spec), layout.rows_.size(), first, layout.rows_.end, wanted.begin,
                    wanted.end);
  }
  return layout;
}

}  // namespace statecache::client
