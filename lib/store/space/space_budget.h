// Counts the store's space against its capacity, its quotas and the write budget. Thread-safe. Its lock
// is held for arithmetic only: it evicts nothing and waits for nothing.
//
// A put takes space in two steps. It reserves its whole size at once, which is granted if evicting could make
// the room, and tells the evictor to begin. Then it claims each piece before writing it, which is granted
// once the room is really there. So a put begins at once in a full store, and the disk never holds too much.
//
// Each namespace in the settings has its reserved share to itself, whether it fills it or not. They compete
// for the common space that is left.
#pragma once

#include "eviction/write_budget.h"
#include "store/index/extent.h"
#include "store/settings.h"
#include "store/space/volume_space.h"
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
  const bool is_move = false;  // of a file that its namespace is charged for already
  uint64_t reserved_bytes = 0;
  uint64_t claimed_bytes = 0;
  WriterSpace space;
};

// Why a namespace has no room beyond its reserved share. It gives no figure, since tenants are told it.
constexpr std::string_view kAllSpaceIsReserved =
    "the namespaces' reserved shares take all of the space that the store really has";

// What a namespace could store.
struct Room {
  uint64_t largest_bytes = 0;  // if nothing else were stored
  // Free bytes reported to this namespace, rounded so that it can't infer other tenants' usage.
  uint64_t disclosed_bytes = 0;
  bool is_all_reserved = false;  // there is no common space
};

// Why something has to be evicted.
struct Surplus {
  std::vector<std::string> over_quota;
  bool is_common_overfull = false;
  bool is_over_capacity = false;  // with no help from puts in flight, so the reserved shares must give way
  bool is_disk_overfull = false;  // the disks alone, or each is too full for a file that waits
  bool is_memory_short = false;   // of its headroom
  uint64_t moving_bytes = 0;
  uint64_t headroom_lacking = 0;  // of the disk space that is kept free ahead of the puts

  bool is_due() const {
    return !over_quota.empty() || is_common_overfull || is_over_capacity || is_disk_overfull;
  }
};

class SpaceBudget {
 public:
  // The volumes are the disks, then the memory.
  explicit SpaceBudget(std::shared_ptr<const Settings> settings,
                       std::span<const VolumeId> volumes = std::array{0U});

  void configure(std::shared_ptr<const Settings> settings);
  bool has_volume(VolumeId volume) const;
  // One for each volume.
  void set_readings(std::span<const VolumeReading> readings);
  // All on that disk but block files, as measured.
  void set_overhead(VolumeId home, uint64_t bytes);
  // The index's growth, until it is measured again.
  void add_overhead(uint64_t bytes);
  // Between measurements the estimate only grows, and a burst of puts could fill a small store with it.
  bool should_measure_overhead() const;

  void add_file(const std::string& namespace_name, VolumeId volume, uint64_t bytes);
  void adjust_unloaded(const std::string& namespace_name, int64_t change);
  void adjust_held(const std::string& namespace_name, int64_t change);
  // A file is on its way to the deleter. Its space can be reserved, and after note_deleted() claimed.
  void free_file(const std::string& namespace_name, VolumeId volume, uint64_t bytes);
  void note_deleted(VolumeId volume, uint64_t bytes);

  // A file is to move to a disk. One from memory is charged to the write budget at once. The mover then calls
  // reserve_move().
  void begin_move(VolumeId from, uint64_t bytes);
  // With a target, the file now counts there, and as being deleted where it was.
  void end_move(VolumeId from, std::optional<VolumeId> target, uint64_t bytes);
  // Whether the disks take that much more without evicting. Nothing if they can't take it at all.
  std::optional<bool> disks_have_room(uint64_t bytes) const;
  // With a memory tier, the store may have room for more than its disks alone.
  Status check_fits_disks(uint64_t bytes) const;
  uint64_t excess_bytes(VolumeId disk) const;

  bool limits_writes() const;
  // Whether disk_write_budget allows it. Without a chance of a reuse, someone insists on it.
  bool may_write(uint64_t bytes, std::optional<float> chance);
  WriteBalance write_balance();
  void restore(const WriteBalance& balance);

  Room room_of(const std::string& namespace_name) const;
  // Fails with NoSpace unless evicting could make room for that many more bytes.
  Status check_room(const std::string& namespace_name, uint64_t bytes) const;
  // The memory, if there is one that takes files and is large enough.
  Tier tier_for(uint64_t bytes) const;
  Status reserve(Reservation& reservation, Tier tier, uint64_t bytes);
  void reserve_move(Reservation& reservation, uint64_t bytes);
  // The volume for a file of about that size. Nothing if none has the room yet.
  Result<std::optional<VolumeId>> place(Reservation& reservation, uint64_t bytes);
  // What it has yet to place in memory. That goes to the disks after redirect_to_disk().
  std::optional<uint64_t> expected_in_memory(const Reservation& reservation) const;
  void redirect_to_disk(Reservation& reservation);
  // False if the room isn't there yet. The reservation grows if it must.
  Result<bool> claim(Reservation& reservation, VolumeId volume, uint64_t bytes);
  // What was claimed for those extents now counts as files. What is unclaimed is given back.
  void settle(Reservation& reservation, std::span<const ExtentPtr> extents);
  // Gives it all back. What its `space` still claims is for note_deleted().
  void cancel(Reservation& reservation);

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
    bool is_all_reserved() const { return all_shares_bytes > 0 && common_bytes() == 0; }
  };

  void adjust(const std::string& name, Field field, int64_t change) SC_REQUIRES(mutex_);
  NamespaceUsage usage_of(std::string_view name) const SC_REQUIRES(mutex_);
  VolumeSpace::Limit evictor_limit() const SC_REQUIRES(mutex_);
  Division divide(VolumeSpace::Limit limit) const SC_REQUIRES(mutex_);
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
  VolumeSpace volumes_ SC_GUARDED_BY(mutex_);
  eviction::WriteBudget writes_ SC_GUARDED_BY(mutex_);
  uint64_t written_bytes_ SC_GUARDED_BY(mutex_) = 0;
};

}  // namespace statecache::store
