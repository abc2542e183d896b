// What statecache is compared with, on the workload's values and buffers. Each function tries the peer's
// settings, and gives the side that was fastest.
#pragma once

#include "bench/valkey.h"
#include "bench/workload.h"

namespace statecache::bench {

constexpr uint32_t kConnections = 2;  // on both sides

// Sets or gets the pieces, with an equal share on each connection.
using Transfer = decltype(&ValkeyConnection::get);
void transfer(const Valkey& valkey, bool over_tcp, std::span<const util::MutableBytes> pieces, size_t depth,
              Transfer call);

Side valkey_get(const Valkey& valkey, Workload& workload, bool over_tcp);
Side valkey_set(const Valkey& valkey, Workload& workload);

// Of a file at that path, which they make.
Side plain_cold_read(const std::string& path, Workload& workload);
Side plain_durable_write(const std::string& path, Workload& workload, uint32_t gibibytes);

// Takes a file that has been synced out of the page cache.
void drop_from_cache(const std::string& path);

// Returns once the file system has written, and discarded, all that earlier work left it.
void settle_disk();

}  // namespace statecache::bench
