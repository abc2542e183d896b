// What a test and the preloaded shim share. The shim sits between the real daemon and the C library, so it
// is under RocksDB and the block files alike, and it touches only paths under FAULT_DIR.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace statecache::test {

// Mapped from the file FAULT_CONTROL by both processes.
struct ShimControl {
  std::atomic<uint64_t> calls;
  std::atomic<uint64_t> fail_at;  // the call that fails, counted from 1; 0 for none
  std::atomic<bool> stays_full;   // ENOSPC for every write from then on, rather than one EIO
  std::atomic<bool> failed;
  std::atomic<bool> failed_on_block;  // in a read or a sync of a block file, which may cost its put
  std::atomic<bool> stalled;          // every call waits meanwhile, unless the next three narrow that
  std::array<char, 64> stalled_path_part;
  std::atomic<bool> stalls_only_unlinks;
  std::atomic<bool> stalls_only_listings;
  std::atomic<uint64_t> waiting_calls;
  std::atomic<uint64_t> trace_bytes;  // of whole records in FAULT_TRACE
};

// Every change to the store's directory, in order. Two runs of bytes follow each record.
struct TraceRecord {
  enum class Kind : uint64_t {
    Create,         // a file, at `path`
    MakeDirectory,  // at `path`
    Write,          // `data` at `offset`
    Truncate,       // to `offset`
    Rename,         // `path` to `data`
    Unlink,         // `path`
    Sync,           // a file or a directory
    SyncAll,
  };

  Kind kind = Kind::Sync;
  uint64_t inode = 0;
  uint64_t offset = 0;
  uint64_t path_bytes = 0;
  uint64_t data_bytes = 0;
};

}  // namespace statecache::test
