// Counts the store's space against its capacity, its quotas and the free-space floor. Thread-safe. Its lock
// is held for arithmetic only: it evicts nothing and waits for nothing.
//
// A put takes space in two steps. It reserves its whole size at once, which is granted if evicting could make
// the room, and tells the evictor to begin. Then it claims each piece before writing it, which is granted
// once the room is really there. So a put begins at once in a full store, and the disk never holds too much.
//
// Each namespace in the settings has its reserved share to itself, whether it fills it or not. They compete
// for the common space that is left.
#pragma once

#include "store/disk/data_dir.h"
#include "store/settings.h"
#include "store/stats.h"
#include "util/mutex.h"

namespace statecache::store {

struct NamespaceUsage {
  uint64_t file_bytes = 0;      // removed files too, while they are in use
  uint64_t held_bytes = 0;      // the part of that which leases, pins and puts use
  uint64_t reserved_bytes = 0;  // by puts in flight
  uint64_t claimed_bytes = 0;   // the part of that which they have written, or are writing
  uint64_t largest_file_bytes = 0;

  uint64_t used_bytes() const { return file_bytes + reserved_bytes; }
  uint64_t kept_bytes() const { return held_bytes + reserved_bytes; }  // what no eviction can free
};

// One put's part of the budget. The budget's lock guards the numbers.
struct Reservation {
  const std::string namespace_name;
  uint64_t reserved_bytes = 0;
  uint64_t claimed_bytes = 0;
};

// What a namespace could store.
struct Room {
  uint64_t largest_bytes = 0;  // if nothing else were stored
  // Free bytes reported to this namespace, rounded so that it can't infer other tenants' usage.
  uint64_t disclosed_bytes = 0;
};

// Why something has to be evicted.
struct Surplus {
  std::vector<std::string> over_quota;
  bool is_common_overfull = false;
  bool is_over_capacity = false;  // with no help from puts in flight, so the reserved shares must give way
  uint64_t headroom_lacking = 0;  // of the space that is kept free ahead of the puts

  bool is_due() const { return !over_quota.empty() || is_common_overfull || is_over_capacity; }
};

class SpaceBudget {
 public:
  explicit SpaceBudget(std::shared_ptr<const Settings> settings) : settings_(std::move(settings)) {}

  void configure(std::shared_ptr<const Settings> settings);
  void set_disk_space(const DiskSpace& disk);
  // All on the disk but block files, as measured.
  void set_overhead(uint64_t bytes);
  // The index's growth, until it is measured again.
  void add_overhead(uint64_t bytes);
  // Between measurements the estimate only grows, and a burst of puts could fill a small store with it.
  bool should_measure_overhead() const;

  void add_file(const std::string& namespace_name, uint64_t bytes);
  void adjust_files(const std::string& namespace_name, int64_t change);
  void adjust_held(const std::string& namespace_name, int64_t change);
  // A file is on its way to the deleter. Its space can be reserved, and after note_deleted() claimed.
  void free_file(const std::string& namespace_name, uint64_t bytes);
  void note_deleted(uint64_t bytes);

  Room room_of(const std::string& namespace_name) const;
  // Fails with NoSpace unless evicting could make room for that many more bytes.
  Status check_room(const std::string& namespace_name, uint64_t bytes) const;
  Status reserve(Reservation& reservation, uint64_t bytes);
  // False if the room isn't there yet. The reservation grows if it must.
  Result<bool> claim(Reservation& reservation, uint64_t bytes);
  // That much of what was claimed now counts as files. What is unclaimed is given back.
  void settle(Reservation& reservation, uint64_t bytes);
  // Gives it all back. Returns the bytes that are still on the disk, for note_deleted().
  uint64_t cancel(Reservation& reservation);

  Surplus surplus() const;
  // Whether evicting a file of that size leaves the namespace its reserved share.
  bool may_lose(const std::string& namespace_name, uint64_t bytes) const;

  // Fills in the fields about space.
  void report(Stats& stats) const;

 private:
  using Field = uint64_t NamespaceUsage::*;
  using Measure = uint64_t (NamespaceUsage::*)() const;

  // How the space for block files is divided. If the reserved shares exceed it, they shrink alike.
  struct Division {
    uint64_t space_bytes = 0;
    uint64_t all_shares_bytes = 0;

    uint64_t common_bytes() const { return space_bytes - std::min(space_bytes, all_shares_bytes); }
  };

  void adjust(const std::string& name, Field field, int64_t change) SC_REQUIRES(mutex_);
  NamespaceUsage usage_of(std::string_view name) const SC_REQUIRES(mutex_);
  uint64_t min_free_bytes() const SC_REQUIRES(mutex_);
  uint64_t limit_bytes() const SC_REQUIRES(mutex_);
  uint64_t evictor_limit_bytes() const SC_REQUIRES(mutex_);
  uint64_t bytes_on_disk() const SC_REQUIRES(mutex_);
  Division divide(uint64_t limit) const SC_REQUIRES(mutex_);
  uint64_t quota_of(std::string_view name) const SC_REQUIRES(mutex_);
  uint64_t share_of(const Division& division, std::string_view name) const SC_REQUIRES(mutex_);
  uint64_t common_taken(const Division& division, Measure measure) const SC_REQUIRES(mutex_);
  uint64_t largest_bytes(const Division& division, std::string_view name) const SC_REQUIRES(mutex_);
  uint64_t certain_room(const Division& division, std::string_view name, uint64_t step) const
      SC_REQUIRES(mutex_);
  Status check_room_locked(const std::string& name, uint64_t bytes) const SC_REQUIRES(mutex_);

  mutable util::Mutex mutex_;
  std::shared_ptr<const Settings> settings_ SC_GUARDED_BY(mutex_);
  std::map<std::string, NamespaceUsage, std::less<>> namespaces_ SC_GUARDED_BY(mutex_);
  NamespaceUsage total_ SC_GUARDED_BY(mutex_);
  uint64_t deleting_bytes_ SC_GUARDED_BY(mutex_) = 0;
  uint64_t overhead_bytes_ SC_GUARDED_BY(mutex_) = 0;
  DiskSpace disk_ SC_GUARDED_BY(mutex_) = kUnmeasuredDisk;
  uint64_t bytes_at_measurement_ SC_GUARDED_BY(mutex_) = 0;  // the store's, when disk_ was measured
};

}  // namespace statecache::store
