// Finds the segments that a read asks for, and opens their files. The client reads and checks the bytes. It
// owns no state. Thread-safe.
#pragma once

#include "store/read/extent_source.h"
#include "store/read/lease_table.h"

namespace statecache::store {

// Keyed blocks up to this size travel with their lookup's answer, since a round trip for each would cost more
// than their bytes.
constexpr uint64_t kMaxSmallBlockBytes = 64 << 10;

class Reader {
 public:
  // It borrows them all.
  Reader(const DataDir& dir, FooterCache& footers, DropDamaged drop_damaged, SharedCounters& counters)
      : dir_(dir), footers_(footers), drop_damaged_(std::move(drop_damaged)), counters_(counters) {}

  // A file that turns out to be missing or cut short is dropped, and the read fails with Damaged.
  Result<ReadBatch> read(const LeasePart& part, const ReadRequest& request);
  // As many of the first hits as fit, up to one whose file can't be opened. It fails as read() does.
  Result<WholeBlocks> read_blocks(std::span<const LeasePart* const> parts, ReadRequest request);
  // Those of the hits that are small and in the page cache. `leases` has null for a miss. It leaves any fault
  // for read() to find.
  WholeBlocks read_small_blocks(std::span<const LeasePtr> leases);
  // Drops the file if it really is damaged.
  Status report_damage(const Lease& lease, uint64_t file_id);

 private:
  Error note_failure(const Error& error, const FileRange* culprit);
  void count_bytes(const ReadBatch& batch);

  const DataDir& dir_;
  FooterCache& footers_;
  const DropDamaged drop_damaged_;
  SharedCounters& counters_;
};

}  // namespace statecache::store
