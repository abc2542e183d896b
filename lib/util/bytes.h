// Views of raw bytes.
#pragma once

#include <bit>
#include <cstddef>
#include <span>
#include <string_view>

namespace statecache::util {

static_assert(std::endian::native == std::endian::little, "disk and wire formats are little-endian");

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

inline Bytes as_bytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

inline std::string_view as_text(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace statecache::util
