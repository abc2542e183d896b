#include "client/read_team.h"

#include <algorithm>

#include "tensor/keyed_block.h"

namespace statecache::client {
namespace {

constexpr uint64_t kMinThreadBytes = 256 << 10;   // less isn't worth starting a thread for
constexpr uint64_t kOrderedShareBytes = 1 << 20;  // with on_tensor, smaller tensors share a request

using ReadShare = std::function<Status(SegmentReader&, size_t share, Scratch&)>;

uint64_t threads_for(uint64_t bytes, uint64_t threads) {
  return std::clamp<uint64_t>(bytes / kMinThreadBytes, 1, threads);
}

// The threads take the shares in order.
Status run_team(const std::shared_ptr<Pool>& pool, const Deadline& deadline, uint64_t threads, size_t shares,
                const ReadShare& read_share) {
  std::atomic<size_t> next_share = 0;
  std::atomic<bool> has_failed = false;
  Status first_failure;
  const auto work = [&](Channel channel) {
    Status status = without_exceptions([&]() -> Status {
      SegmentReader reader(std::move(channel), deadline);
      Scratch scratch;
      for (size_t share = next_share++; share < shares && !has_failed; share = next_share++) {
        SC_TRY(read_share(reader, share, scratch));
      }
      return {};
    });
    if (!status && !has_failed.exchange(true)) {
      first_failure = std::move(status);
    }
  };
  SC_ASSIGN(Channel own, Channel::borrow(pool, deadline));
  {
    std::vector<std::jthread> others;
    while (others.size() + 1 < std::min(threads, shares)) {
      // One that gets no thread or no connection leaves its work to the rest.
      others.push_back(start_thread([&] {
        if (auto channel = without_exceptions([&] { return Channel::borrow(pool, deadline); })) {
          work(*std::move(channel));
        }
      }));
    }
    work(std::move(own));
  }
  return first_failure;
}

// Reports tensors in order: a share that finishes early waits for those before it. Thread-safe.
class Announcer {
 public:
  // It borrows both.
  Announcer(std::span<const model::Range> shares, const std::function<void(size_t)>& on_tensor)
      : shares_(shares), on_tensor_(on_tensor), is_done_(shares.size()) {}

  void finish(size_t share) {
    const std::lock_guard lock(mutex_);
    is_done_[share] = true;
    while (on_tensor_ && announced_ < shares_.size() && is_done_[announced_]) {
      // If a callback throws, its share stays unannounced, and so does every later one.
      is_done_[announced_] = false;
      for (size_t index = shares_[announced_].begin; index < shares_[announced_].end; ++index) {
        on_tensor_(index);
      }
      ++announced_;
    }
  }

 private:
  const std::span<const model::Range> shares_;
  const std::function<void(size_t)>& on_tensor_;
  std::mutex mutex_;
  std::vector<bool> is_done_;
  size_t announced_ = 0;
};

HitRead part_of(const PlannedRead& read, model::Range tensors, Scratch& scratch) {
  return {&read.plan.scope(), read.plan.wanted().subspan(tensors.begin, tensors.size()),
          [&read, &scratch, first = tensors.begin](size_t index, const StoredSegment& segment) {
            read.consumer(first + index, segment, scratch);
          }};
}

HitRead all_of(const PlannedRead& read, Scratch& scratch) {
  return part_of(read, {0, read.plan.wanted().size()}, scratch);
}

// False unless its bytes came with the lookup.
Result<bool> read_small_block(const PlannedRead& read) {
  const Lease& lease = read.plan.lease();
  if (lease.small_blocks == nullptr) {
    return false;
  }
  SegmentChecker checker(read.plan.scope().manifest, read.plan.wanted());
  Scratch scratch;
  return lease.small_blocks->read(
      lease.small_block, checker,
      [&](size_t index, const StoredSegment& segment) { read.consumer(index, segment, scratch); });
}

}  // namespace

Status read_hit(const PlannedRead& read, uint64_t threads, const std::function<void(size_t)>& on_tensor,
                const Deadline& deadline) {
  const ReadPlan& plan = read.plan;
  SC_ASSIGN(const bool is_read, read_small_block(read));
  if (is_read) {
    for (size_t index = 0; on_tensor && index < plan.wanted().size(); ++index) {
      on_tensor(index);
    }
    return {};
  }
  threads = threads_for(plan.total_bytes(), threads);
  const std::vector<model::Range> shares =
      plan.shares(on_tensor ? kOrderedShareBytes : plan.total_bytes() / threads);
  Announcer announcer(shares, on_tensor);
  return run_team(plan.lease().pool, deadline, threads, shares.size(),
                  [&](SegmentReader& reader, size_t share, Scratch& scratch) -> Status {
                    SC_TRY(reader.read(part_of(read, shares[share], scratch)));
                    announcer.finish(share);
                    return {};
                  });
}

Status read_hits(std::span<const PlannedRead> reads, uint64_t threads, const Deadline& deadline) {
  std::vector<const PlannedRead*> left;
  uint64_t total_bytes = 0;
  for (const PlannedRead& read : reads) {
    SC_ASSIGN(const bool is_read, read_small_block(read));
    if (!is_read) {
      left.push_back(&read);
      total_bytes += read.plan.total_bytes();
    }
  }
  if (left.empty()) {
    return {};
  }
  threads = threads_for(total_bytes, threads);
  // A share usually fits in one batch.
  const uint64_t share_bytes = std::min(total_bytes / threads, protocol::kFullBatchBytes);
  std::vector<std::vector<const PlannedRead*>> shares;
  uint64_t bytes = 0;
  for (const PlannedRead* read : left) {
    if (shares.empty() || bytes >= share_bytes || shares.back().size() == model::kMaxBlockKeys) {
      shares.emplace_back();
      bytes = 0;
    }
    shares.back().push_back(read);
    bytes += read->plan.total_bytes();
  }
  return run_team(left.front()->plan.lease().pool, deadline, threads, shares.size(),
                  [&](SegmentReader& reader, size_t share, Scratch& scratch) {
                    std::vector<HitRead> hits;
                    for (const PlannedRead* read : shares[share]) {
                      hits.push_back(all_of(*read, scratch));
                    }
                    return reader.read_whole(hits);
                  });
}

}  // namespace statecache::client
