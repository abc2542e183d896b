// Looks after a store with several volumes. It drops what a lost one held, moves the index off a home that
// has failed or is draining, and keeps copies of the small files on every other disk.
// For one thread at a time, unless a method says otherwise.
#pragma once

#include "store/admin/remover.h"
#include "store/disk/tier_file.h"
#include "store/recovery/index_rebuilder.h"

namespace statecache::store {

class DiskKeeper {
 public:
  // It borrows them all.
  DiskKeeper(DataDir& dir, const Database& database, const ExtentMap& map, ManifestRegistry& manifests,
             Committer& committer, SharedCounters& counters, PinKeeper& pins, Remover& remover,
             FileDeleter& deleter, TierFile& tier_file)
      : dir_(dir),
        database_(database),
        map_(map),
        manifests_(manifests),
        committer_(committer),
        counters_(counters),
        pins_(pins),
        remover_(remover),
        deleter_(deleter),
        tier_file_(tier_file),
        copies_(dir.volumes().size()) {}

  // For twice a second. Thread-safe, and it never waits.
  void watch();
  // The same, once the index is loaded. True if the home has moved, so that the index must be written again.
  bool run_round();
  // Returns once the copies are current, on the disks that work.
  void copy_now();
  // Starts or stops moving a disk's files to the others, and gives its path. Thread-safe.
  Result<std::string> set_draining(const std::string& path, bool is_draining);

 private:
  using Version = std::array<uint64_t, 4>;
  struct Copies {
    std::optional<Version> version;  // that the disk has, or is getting
    std::future<Status> job;
  };

  void drop_files_of(const Volume& volume);
  Volume* better_home();
  Status move_home(Volume& disk);
  std::future<Status> start_copying(const Volume& disk, bool only_manifests);
  void update_copies();

  DataDir& dir_;
  const Database& database_;
  const ExtentMap& map_;
  ManifestRegistry& manifests_;
  Committer& committer_;
  SharedCounters& counters_;
  PinKeeper& pins_;
  Remover& remover_;
  FileDeleter& deleter_;
  TierFile& tier_file_;
  std::vector<Copies> copies_;  // for each volume
  std::set<VolumeId> emptied_;  // lost volumes whose extents are dropped
  uint32_t unwritable_rounds_ = 0;
};

}  // namespace statecache::store
