// Finds the objects that evictions have voided, and deletes them. A name shows neither an object's writer nor
// the block before it, so this reads the start of each. Thread-safe.
#pragma once

#include "remote/bucket/shared_objects.h"
#include "remote/results.h"

namespace statecache::remote {

constexpr size_t kMaxTracedObjects = 1 << 20;  // of one folder, that are kept in memory

struct ObjectHead {
  int64_t generation = 0;  // its label's
  std::vector<store::BlockFooter> footers;
};

// Nothing if the object is absent, damaged or from a later release.
Result<std::optional<ObjectHead>> read_head(SharedObjects& shared, const std::string& name);

// The same for an object whose start is at hand.
std::optional<ObjectHead> parse_head(const std::string& name, std::string_view start,
                                     const s3::Version& version);

// Given Remover::eviction_path(), whose first node has been evicted: how many of its nodes serve no other
// prompt in the bucket either. At least 1.
Result<size_t> count_unshared_nodes(SharedObjects& shared, std::span<const store::NodeSpan> path);

// Each deletes void objects and those that build on them, and adds to `swept` as it goes.
// For evictions that were just sent.
Status remove_evicted(SharedObjects& shared, const Evictions& sent, Swept& swept);
// For all that are known, in case something was left.
Status remove_all_evicted(SharedObjects& shared, Swept& swept);

// Deletes an object that this daemon wrote in that generation, unless a later put has replaced it.
Status remove_own_upload(SharedObjects& shared, const std::string& name, int64_t generation);

}  // namespace statecache::remote
