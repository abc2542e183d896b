// Shares a read between threads, each with a connection of its own. The first failure stops them.
#pragma once

#include "client/read_plan.h"

namespace statecache::client {

// Takes an index among a plan's tensors, a verified segment, and memory of the calling thread's own.
using Consumer = std::function<void(size_t, const StoredSegment&, Scratch&)>;

struct PlannedRead {
  ReadPlan plan;
  Consumer consumer;
};

// The threads share its tensors. `on_tensor` is as in ReadOptions.
Status read_hit(const PlannedRead& read, uint64_t threads, const std::function<void(size_t)>& on_tensor,
                const Deadline& deadline);

// The threads share the hits, which are whole and have one pool.
Status read_hits(std::span<const PlannedRead> reads, uint64_t threads, const Deadline& deadline);

}  // namespace statecache::client
