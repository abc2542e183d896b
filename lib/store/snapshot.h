// A copy of a running store. Thread-safe.
#pragma once

#include "store/control.h"
#include "store/parts.h"

namespace statecache::store {

// Nothing is evicted while it waits to be copied. The directory becomes a store only once the copy is whole.
Result<Totals> write_snapshot(Parts& parts, const std::string& directory, const Progress& progress);

}  // namespace statecache::store
