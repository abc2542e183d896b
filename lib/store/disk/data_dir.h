// The store's directories: one or more disks, and perhaps one in memory. Thread-safe.
//
// One disk is the home, with the index and the small files. The others have copies of those small files that
// nothing else could replace, so any disk can become the home.
#pragma once

#include "store/disk/volume.h"
#include "store/settings.h"

namespace statecache::store {

constexpr std::string_view kClearsFile = "clears";
constexpr std::string_view kPolicyFile = "demand";
constexpr std::string_view kGhostsFile = "ghosts";
constexpr std::string_view kHistoryFile = "history";
constexpr std::string_view kUsageFolder = "usage";
constexpr std::string_view kPinsFile = "pins";
constexpr std::string_view kTierFile = "tier";
constexpr std::string_view kUploadsFile = "uploads";
constexpr std::string_view kSyncedSequenceFile = "synced";
constexpr std::string_view kWriteBalanceFile = "writes";

// Absolute, without `.`, `..` or a final slash, as volumes and their labels have it. It follows no link.
std::string plain_path(const std::string& path);

class DataDir {
 public:
  // Creates the directories that are missing or empty, and locks them all for the life of the result. An
  // older store gets the current version number. A newer one, another store's disk, or a directory that holds
  // something else is refused. Of several disks, one that fails is left out.
  static Result<std::unique_ptr<DataDir>> open(const Directories& directories, bool has_memory);
  // Locks a store, and changes nothing. It refuses fewer directories than the store last had.
  static Result<std::unique_ptr<DataDir>> open_existing(const Directories& directories, bool has_memory);

  // The disks in the order given, and then the memory.
  std::span<const std::unique_ptr<Volume>> volumes() const { return volumes_; }
  bool has_several() const { return volumes_.size() > 1; }
  bool has_memory() const { return volumes_.back()->is_memory(); }
  // Its place in volumes(), or their count if the store has no such volume.
  size_t place_of(VolumeId id) const;
  // It must be one of the store's.
  Volume& volume(VolumeId id) const { return *volumes_[place_of(id)]; }

  Volume& home() const { return *home_; }
  std::string path_of(std::string_view name) const { return home().path_of(name); }
  std::string index_path() const { return path_of("index"); }
  std::string manifests_path() const { return path_of("manifests"); }
  // What is on the home beside the block files: the index, the small files and the directories themselves.
  uint64_t measure_overhead_bytes() const;

  // These are for one thread at a time.
  // From now on, also after a crash, the index is expected on that disk. It has none yet.
  Status move_home(Volume& disk);
  // Records which disks are lost or draining. It doesn't wait.
  void update_labels();
  // Makes the memory's directory again, after someone has deleted it.
  Status restore_memory();

 private:
  DataDir() = default;

  Status lock_disks(const Directories& directories, bool may_create);
  using Labels = std::vector<std::optional<VolumeLabel>>;  // as found, for each disk

  Result<Labels> read_labels();
  Status check_unlabelled_disks(const Volume* labelled);
  Status empty_former_disks(Labels& labels);
  // One that fails is left out, unless it is the home.
  Status for_each_disk(const std::function<Status(const Volume& disk)>& step);
  Status label_disks(Labels& labels, const std::string& memory_dir);
  std::vector<VolumeLabel::Disk> describe_disks() const;
  void send_labels() const;
  Status add_memory(const std::string& parent, bool may_create);
  Status write_label(const Volume& volume) const;
  VolumeLabel label_of(const Volume& volume) const;

  std::vector<std::unique_ptr<Volume>> volumes_;
  std::atomic<Volume*> home_ = nullptr;
  VolumeLabel label_;            // all but its `volume` are the same on each
  bool is_index_stale_ = false;  // it may name the volumes wrongly
};

}  // namespace statecache::store
