// Counts each volume's bytes against its capacity and its free-space floor, and chooses the volume for a new
// file. Arithmetic only. Not thread-safe: the SpaceBudget's lock guards it.
//
// A writer's bytes are first expected in a tier, then promised to a volume file by file, and then claimed
// there piece by piece. Choosing late means that a file goes to whichever disk eviction has made room on.
#pragma once

#include <boost/container/flat_map.hpp>
#include <set>
#include <span>
#include <vector>

#include "store/disk/volume.h"
#include "store/settings.h"
#include "store/stats.h"

namespace statecache::store {

enum class Tier : uint8_t { Disk, Memory };

constexpr uint64_t minus(uint64_t a, uint64_t b) {
  return a - std::min(a, b);
}

// One writer's bytes.
struct WriterSpace {
  struct OnVolume {
    uint64_t promised_bytes = 0;
    uint64_t claimed_bytes = 0;
  };

  Tier tier = Tier::Disk;
  uint64_t expected_bytes = 0;
  uint64_t waiting_bytes = 0;  // of a file that no disk has room for yet
  boost::container::flat_map<VolumeId, OnVolume> volumes;
};

// A volume, as it was just seen.
struct VolumeReading {
  DiskSpace space = kUnmeasuredDisk;
  bool takes_files = true;
  bool is_draining = false;
  uint64_t sharers = 1;  // the volumes on its file system
};

class VolumeSpace {
 public:
  // Whether a volume's limit heeds the free-space floor too.
  enum class Limit : uint8_t { Capacity, Floor };

  // The disks, then the memory.
  explicit VolumeSpace(std::span<const VolumeId> ids);

  void configure(const Settings& settings);
  void set_readings(std::span<const VolumeReading> readings);
  void set_overhead(VolumeId home, uint64_t bytes);
  void add_overhead(uint64_t bytes) { at(home_).overhead_bytes += bytes; }
  uint64_t overhead_bytes() const { return at(home_).overhead_bytes; }

  bool has(VolumeId id) const;
  bool has_several() const { return volumes_.size() > 1; }
  bool has_memory() const { return is_memory(volumes_.back().id); }

  void add_file(VolumeId id, uint64_t bytes) { at(id).file_bytes += bytes; }
  // Files that the index counts and the tree hasn't loaded. They may be on any volume.
  void adjust_unloaded(int64_t change) { unloaded_bytes_ += change; }
  void free_file(VolumeId id, uint64_t bytes);
  void note_deleted(VolumeId id, uint64_t bytes) { at(id).deleting_bytes -= bytes; }
  // A file is to move to a disk. A WriterSpace then takes over its expected bytes.
  void begin_move(VolumeId from, uint64_t bytes);
  void end_move(VolumeId from, uint64_t bytes) { at(from).moving_bytes -= bytes; }

  // Room for block files.
  uint64_t space_bytes(Limit limit) const;
  uint64_t space_bytes(Tier tier, Limit limit) const;
  // What a tier will hold once its writers and moves have ended.
  uint64_t demand_bytes(Tier tier) const;
  uint64_t moving_bytes() const;
  // Fails with NoSpace if no volume takes files.
  Status check_open(bool may_tell_figures) const;
  bool is_open(Tier tier) const;
  bool is_waiting_for_a_disk() const;
  // How much has to move off a disk that is draining, or is over its capacity.
  uint64_t excess_bytes(VolumeId id) const;

  void expect(WriterSpace& writer, uint64_t bytes);
  void redirect_to_disk(WriterSpace& writer);
  // Nothing if no volume of the writer's tier has the room yet. Fails if no disk ever could.
  Result<std::optional<VolumeId>> place(WriterSpace& writer, uint64_t bytes);
  // False if the room isn't there yet.
  bool claim(WriterSpace& writer, VolumeId id, uint64_t bytes);
  // That much of what was claimed now counts as files.
  void settle(WriterSpace& writer, VolumeId id, uint64_t bytes);
  // Gives back all but what is claimed.
  void release_unclaimed(WriterSpace& writer);
  // What is claimed counts as being deleted.
  void cancel(WriterSpace& writer);

  void report(Stats& stats) const;

 private:
  struct Usage : VolumeReading {
    VolumeId id = 0;
    uint64_t capacity_bytes = 0;
    uint64_t overhead_bytes = 0;
    uint64_t file_bytes = 0;    // removed files too, while they are in use
    uint64_t moving_bytes = 0;  // the part of that which is to move away
    uint64_t promised_bytes = 0;
    uint64_t claimed_bytes = 0;
    uint64_t deleting_bytes = 0;
    uint64_t bytes_at_reading = 0;  // the store's, when `space` was measured
    double turn = 0;                // bytes placed on it so far, over its capacity; the lowest is next

    Tier tier() const { return is_memory(id) ? Tier::Memory : Tier::Disk; }
  };

  Usage& at(VolumeId id);
  const Usage& at(VolumeId id) const;
  uint64_t& expected_in(Tier tier) { return expected_bytes_[static_cast<size_t>(tier)]; }
  uint64_t min_free_bytes(const Usage& volume) const;
  bool is_squeezed(const Usage& volume) const;
  bool is_open(const Usage& volume) const { return volume.takes_files && !is_squeezed(volume); }
  uint64_t bytes_on(const Usage& volume) const;
  uint64_t taken_bytes(const Usage& volume) const;
  uint64_t space_of(const Usage& volume, Limit limit) const;
  bool has_room(const Usage& volume, uint64_t bytes) const;
  void set_waiting(WriterSpace& writer, uint64_t bytes);

  std::vector<Usage> volumes_;
  VolumeId home_;
  std::optional<uint64_t> min_free_bytes_;
  uint64_t unloaded_bytes_ = 0;
  std::array<uint64_t, 2> expected_bytes_{};  // by tier
  std::multiset<uint64_t> waiting_bytes_;
};

}  // namespace statecache::store
