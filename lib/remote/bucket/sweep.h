// Deletes objects from the bucket, and never one whose name isn't ours. Thread-safe.
#pragma once

#include "remote/bucket/shared_objects.h"
#include "remote/results.h"

namespace statecache::remote {

// Each adds to `swept` as it goes, so that a failure leaves a true count.
Status remove_cleared(SharedObjects& shared, const store::ModelFilter& filter, Swept& swept);
// What was cleared, evicted or has expired, and then what was used least recently, tails first, until at most
// `max_bytes` are left. The use logs aren't counted.
Status collect_garbage(SharedObjects& shared, uint64_t max_bytes, Swept& swept);
// In a versioned bucket, deletes for good what was deleted or replaced under that prefix.
Status remove_old_versions(SharedObjects& shared, const std::string& prefix);

}  // namespace statecache::remote
