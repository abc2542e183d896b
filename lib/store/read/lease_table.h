// The hits that callers may still read. Thread-safe. Its lock is held only for work on its tables, and leases
// are destroyed after it is released.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>

#include "store/index/path.h"
#include "store/requests.h"
#include "store/space/extent_refs.h"

namespace statecache::store {

// One manifest's part of a hit.
struct LeasePart {
  Manifest manifest;
  std::vector<FileRange> ranges;

  // The optional tensors that its checkpoint lacks.
  const std::vector<uint32_t>& omitted() const { return ranges.back().extent->omitted; }
};

// Immutable but for `read_tokens`. Its files stay for as long as it exists, so a read that has it can finish
// after its release.
struct Lease {
  Lease(const Match& found, std::vector<LeasePart> all_parts, ExtentRefs held)
      : match(found), parts(std::move(all_parts)), refs(std::move(held)) {}

  Match match;
  std::vector<LeasePart> parts;
  ExtentRefs refs;
  // The range that spans all that was read, with its begin in the upper half. A reported hit starts as read.
  mutable std::atomic<uint64_t> read_tokens = 0;

  // Gives the tokens by which that range grows.
  uint64_t note_read(Range tokens) const;
  Result<const LeasePart*> part_of(const Digest& manifest) const;
};
using LeasePtr = std::shared_ptr<const Lease>;

class LeaseTable {
 public:
  LeaseTable(const SharedSettings& settings, SharedCounters& counters)
      : settings_(settings), counters_(counters) {}

  // Takes all of them or none. Their ids are unguessable.
  Result<std::vector<LeaseId>> add(const Caller& caller, std::span<const LeasePtr> leases,
                                   std::chrono::milliseconds duration);
  // Finds a lease of the caller's namespace, and starts its time again.
  Result<LeasePtr> renew(const Caller& caller, const LeaseId& id);

  void release(const Caller& caller, std::span<const LeaseId> ids);
  void release_all(uint64_t connection);
  void release_expired();

  size_t size() const;

 private:
  using Time = std::chrono::steady_clock::time_point;

  struct IdHash {
    size_t operator()(const LeaseId& id) const noexcept {
      size_t random = 0;
      std::memcpy(&random, id.data(), sizeof random);
      return random;
    }
  };
  struct Count {
    uint64_t leases = 0;
    uint64_t files = 0;
  };
  struct Connection {
    std::string namespace_name;
    boost::unordered_flat_set<LeaseId, IdHash> leases;
    uint64_t files = 0;
  };
  struct Entry {
    LeasePtr lease;
    uint64_t connection = 0;
    std::chrono::milliseconds duration{};
    Time expires;
    Time last_expiry;  // however often it is renewed
  };

  Status check_limits(const Caller& caller, const Settings& settings) const SC_REQUIRES(mutex_);
  Entry* find(const Caller& caller, const LeaseId& id) SC_REQUIRES(mutex_);
  LeasePtr remove(LeaseId id) SC_REQUIRES(mutex_);

  const SharedSettings& settings_;
  SharedCounters& counters_;
  mutable util::Mutex mutex_;
  boost::unordered_flat_map<LeaseId, Entry, IdHash> entries_ SC_GUARDED_BY(mutex_);
  std::map<uint64_t, Connection> connections_ SC_GUARDED_BY(mutex_);
  std::map<std::string, Count> namespaces_ SC_GUARDED_BY(mutex_);
  uint64_t files_ SC_GUARDED_BY(mutex_) = 0;
};

}  // namespace statecache::store
