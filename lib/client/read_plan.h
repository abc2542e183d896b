// A checked read of one hit. It borrows the lease. Threads may share it once its tensors are added.
#pragma once

#include "client/segment_reader.h"
#include "client/state.h"

namespace statecache::client {

bool has_tensor(const Lease& lease, uint32_t part, uint32_t tensor);

class ReadPlan {
 public:
  static Result<ReadPlan> make(const Lease& lease, const ReadOptions& options);

  Result<Wanted> add(std::string_view name);

  // Cuts the tensors, in order, into runs of at least `share_bytes`. Each run is asked for as a whole. Later
  // ones may be longer, since by then the reader is ahead of whoever waits for them.
  std::vector<model::Range> shares(uint64_t share_bytes) const;

  const Lease& lease() const { return lease_; }
  const ReadScope& scope() const { return scope_; }
  std::span<const Wanted> wanted() const { return wanted_; }
  uint64_t total_bytes() const { return total_bytes_; }

 private:
  ReadPlan(const Lease& lease, const ReadOptions& options);

  uint64_t bytes_of(const Wanted& wanted) const;

  const Lease& lease_;
  uint32_t part_;
  ReadScope scope_;
  std::vector<bool> named_;
  std::vector<Wanted> wanted_;
  uint64_t total_bytes_ = 0;
};

}  // namespace statecache::client
