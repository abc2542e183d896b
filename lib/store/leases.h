// The hits that callers may still read. For the holder of the tree's lock.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "store/matcher.h"
#include "store/store.h"

namespace statecache::store {

// One manifest's part of a hit. Immutable, so a read can use it without the lock.
struct LeasePart {
  struct Source {
    EntryRef entry;
    FileInfo file;
    Range tokens;  // those for which it is the file to read
    uint32_t window = 0;
  };

  Manifest manifest;
  std::vector<Source> sources;
  std::vector<uint32_t> omitted;
};

struct Lease {
  using Time = std::chrono::steady_clock::time_point;

  uint64_t connection = 0;
  std::string namespace_name;
  Match match;
  std::vector<std::shared_ptr<const LeasePart>> parts;
  std::vector<Entry*> held;
  std::chrono::milliseconds duration{};
  Time expires;
  Time last_expiry;  // however often it is renewed
};

// Unguessable. It needs no lock.
Result<LeaseId> make_lease_id();

class Leases {
 public:
  Leases(PrefixTree& tree, Counters& counters, const Settings& settings)
      : tree_(tree), counters_(counters), settings_(settings) {}
  Leases(const Leases&) = delete;
  Leases& operator=(const Leases&) = delete;
  ~Leases();

  // Holds what the match needs of each candidate, and marks it as used.
  Result<const Lease*> take(const LeaseId& id, const Caller& caller, std::span<const Candidate> candidates,
                            const Match& match, std::chrono::milliseconds duration, int64_t now_us);
  // Finds a lease of the caller's namespace, and starts its time again.
  Result<const Lease*> renew(const Caller& caller, const LeaseId& id);

  void release(const Caller& caller, const LeaseId& id);
  void release_all(uint64_t connection);
  void release_expired();

  size_t size() const { return leases_.size(); }

 private:
  using Table = std::map<LeaseId, Lease>;

  struct Owned {
    std::set<LeaseId> leases;
    uint64_t files = 0;
  };

  struct Tally {
    uint64_t leases = 0;
    uint64_t files = 0;
  };

  Status check_shared_limits(const std::string& namespace_name) const;
  Table::iterator end_lease(Table::iterator lease);

  PrefixTree& tree_;
  Counters& counters_;
  const Settings& settings_;
  Table leases_;
  std::map<uint64_t, Owned> by_connection_;
  std::map<std::string, Tally> by_namespace_;
  uint64_t held_entries_ = 0;
};

// The part for that manifest.
Result<std::shared_ptr<const LeasePart>> part_of(const Lease& lease, const Digest& manifest);

}  // namespace statecache::store
