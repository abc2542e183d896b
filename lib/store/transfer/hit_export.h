// A hit on its way to another daemon, in batches of blocks as they are stored. The receiver checks the bytes.
#pragma once

#include "store/read/lookups.h"
#include "store/write/committer.h"

namespace statecache::store {

// It keeps its files from eviction, and must be destroyed before its Store. Thread-safe.
class HitExport {
 public:
  struct Block {
    uint32_t subject = 0;  // the place of its manifest in the lookup, or of its key
    int64_t idle_us = 0;   // since its last use, where the store has a time to live
    BlockFooter footer;    // as in ExportedBlock
    util::UniqueFd file;
    std::vector<Range> runs;
  };

  // Of a prompt; zero for keyed blocks.
  uint64_t tokens() const { return tokens_; }
  // Each block comes after those that it builds on.
  size_t batches() const { return batch_ends_.size(); }

  // Brings the bytes into the page cache.
  Result<std::vector<Block>> open(size_t batch) const;
  // Drops those of its files that are damaged.
  void verify(size_t batch) const;

 private:
  friend class HitExporter;

  struct Part {
    uint32_t subject = 0;
    NodeRef node;  // for an attachment, only its extent counts
    uint64_t end = 0;
    uint64_t bytes = 0;  // about
    int64_t idle_us = 0;
  };

  HitExport(const DataDir& dir, StoredExtents& extents, std::vector<LeasePtr> leases)
      : dir_(dir), extents_(extents), leases_(std::move(leases)) {}

  void add_parts(uint32_t subject, const LeasePart& hit, uint64_t from);
  void cut_into_batches();
  std::span<const Part> parts_of(size_t batch) const;

  const DataDir& dir_;
  StoredExtents& extents_;
  std::vector<LeasePtr> leases_;
  uint64_t tokens_ = 0;
  std::vector<Part> parts_;
  std::vector<size_t> batch_ends_;
};

// It owns no state. Thread-safe. It counts no lookup, and leaves recency alone.
class HitExporter {
 public:
  // It borrows them all.
  HitExporter(const DataDir& dir, const SharedSettings& settings, StoredExtents& extents, Lookups& lookups,
              Committer& committer)
      : dir_(dir), settings_(settings), extents_(extents), lookups_(lookups), committer_(committer) {}

  // It leaves out the rows that the receiver has: for each manifest, those of its first `held_tokens`.
  Result<HitExport> of_prompt(const Caller& caller, const LookupRequest& request,
                              std::span<const uint64_t> held_tokens);
  Result<HitExport> of_blocks(const Caller& caller, const BlockLookupRequest& request);

 private:
  HitExport finish(HitExport hit);

  const DataDir& dir_;
  const SharedSettings& settings_;
  StoredExtents& extents_;
  Lookups& lookups_;
  Committer& committer_;
};

}  // namespace statecache::store
