// The decoder behind Hit::read, for callers of Hit::read_stored. Thread-safe.
#pragma once

#include "statecache/client.h"

namespace statecache {

// Writes the segment's rows to `output`, one after the other, as `dtype`. `manifest_dtype` is its tensor's.
Status decode_stored(const StoredSegment& segment, DType manifest_dtype, DType dtype,
                     std::span<std::byte> output);

}  // namespace statecache
