// Keyed blocks that go to the daemon as one put: in two round trips, however many they are, and into one file
// if they are small. For one thread.
#pragma once

#include "client/piece_sender.h"

namespace statecache::client {

class BlockBatch {
 public:
  // Takes the first of the blocks, up to one that is faulty, incomplete or a repeat. It borrows the manifest
  // and the blocks' memory.
  BlockBatch(const Manifest& manifest, std::span<const KeyedBlock> blocks);

  size_t size() const { return names_.size(); }

  // Appends a result for each block. False, with nothing stored, if they had better be put one by one.
  Result<bool> put(const std::shared_ptr<Pool>& pool, const PutOptions& options, const Deadline& deadline,
                   std::vector<PutResult>& results) const;

 private:
  Status send_rows(const Channel& channel, std::span<PutResult> results, const Deadline& deadline) const;

  const Manifest& manifest_;
  std::vector<model::BlockName> names_;
  std::vector<std::vector<Source>> sources_;
};

}  // namespace statecache::client
