// Keeps the store within its capacity and quotas, and above the free-space floor. For the holder of the
// tree's lock.
#pragma once

#include "store/core.h"

namespace statecache::store {

// About what a segment adds to a footer, and a node to the index beside its tokens.
constexpr uint64_t kSegmentRecordBytes = 48;
constexpr uint64_t kEntryRecordBytes = 1024;

// All that counts against the capacity.
uint64_t used_bytes(const Core& core);
// A compaction writes its tables before it deletes those that they replace.
uint64_t with_compaction_room(uint64_t overhead_bytes, const Settings& settings);
uint64_t min_free_bytes(const Settings& settings, const DiskSpace& disk);

// What one prefix of that namespace could take if nothing else were stored.
uint64_t largest_prefix_bytes(Core& core, const DiskSpace& disk, const std::string& namespace_name);
// What it may be told that it could add now.
uint64_t disclosed_room_bytes(Core& core, const DiskSpace& disk, const std::string& namespace_name);

// Fails with NoSpace unless evicting could make room for that many more bytes. It changes nothing.
Status check_room(Core& core, const DiskSpace& disk, const std::string& namespace_name, uint64_t bytes);
// Evicts as needed, within the namespace's quota and the others' reserved shares, and counts the bytes as
// used until unreserve(). What check_room() refuses evicts nothing.
Status reserve(Core& core, const DiskSpace& disk, const std::string& namespace_name, uint64_t bytes);
void unreserve(Core& core, const std::string& namespace_name, uint64_t bytes);

// Each removes up to `max_count` entries, and returns whether more are due.
bool evict_to_capacity(Core& core, size_t max_count);  // and to the quotas
bool expire(Core& core, size_t max_count);

// An upper bound on the disk space of a prefix with that much payload.
uint64_t prefix_disk_bytes(const Manifest& manifest, uint64_t tokens, uint64_t stored_bytes);
// A length up to `tokens` whose prefix takes at most `bytes`, close to the greatest. With
// `all_window_rows`, windows count from the first token.
uint64_t fitting_tokens(const Manifest& manifest, uint64_t tokens, uint64_t bytes, bool all_window_rows);

}  // namespace statecache::store
