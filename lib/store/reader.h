// Finds the segments that a read asks for. It needs no lock.
#pragma once

#include "store/data_dir.h"
#include "store/leases.h"

namespace statecache::store {

// After a failure, `culprit` is the source whose file caused it, if one did.
Result<ReadBatch> read_batch(const DataDir& dir, const LeasePart& part, const ReadRequest& request,
                             const LeasePart::Source*& culprit);

}  // namespace statecache::store
