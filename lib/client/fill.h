// The way from a verified segment to a buffer.
#pragma once

#include "client/layout.h"
#include "client/scratch.h"
#include "statecache/client.h"

namespace statecache::client {

// Decodes and converts the values if it must, in `scratch`.
void fill(const Layout& layout, const StoredSegment& segment, DType manifest_dtype, Stores stores,
          Scratch& scratch);

}  // namespace statecache::client
