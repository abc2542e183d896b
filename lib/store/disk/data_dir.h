// The store's directory: its version, its lock and the names within it. Thread-safe.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "util/files.h"

namespace statecache::store {

constexpr uint32_t kFormatVersion = 2;

constexpr std::string_view kFormatFile = "FORMAT";
constexpr std::string_view kClearsFile = "clears";
constexpr std::string_view kPolicyFile = "demand";
constexpr std::string_view kHistoryFile = "history";
constexpr std::string_view kPinsFile = "pins";
constexpr std::string_view kTierFile = "tier";
constexpr std::string_view kUploadsFile = "uploads";
constexpr std::string_view kSyncedSequenceFile = "synced";

struct DiskSpace {
  uint64_t total_bytes = 0;
  uint64_t free_bytes = 0;
};
// Without a measurement, the write itself will tell.
constexpr DiskSpace kUnmeasuredDisk{UINT64_MAX / 4, UINT64_MAX / 4};

class DataDir {
 public:
  static constexpr uint32_t kShards = 64;

  // Creates the store if the directory is missing or empty, and locks it for the life of the result.
  // An older store gets the current version number. A newer one, or a directory that holds something else, is
  // refused and left untouched.
  static Result<DataDir> open(const std::string& path);

  // Locks a store, and changes nothing.
  static Result<DataDir> open_existing(const std::string& path);

  // Fails with Damaged if the version can't be read, and with VersionMismatch if it is newer.
  Result<uint32_t> version() const;

  const std::string& path() const { return directory_.path; }
  std::string path_of(std::string_view name) const { return path() + "/" + std::string(name); }
  std::string index_path() const { return path_of("index"); }
  std::string manifests_path() const { return path_of("manifests"); }
  std::string shard_path(uint32_t shard) const;
  std::string block_path(uint64_t file_id) const;
  static uint32_t shard_of(uint64_t file_id);

  // Creates the directories that are missing.
  Status create_layout() const;

  // The ids of the block files, in order.
  Result<std::vector<uint64_t>> list_blocks() const;

  // Syncs everything on the file system at once.
  Status sync_file_system() const;
  DiskSpace space() const;
  // What is on disk beside the block files: the index, the small files and the directories themselves.
  uint64_t measure_overhead_bytes() const;

 private:
  explicit DataDir(util::File directory) : directory_(std::move(directory)) {}

  static Result<DataDir> lock(const std::string& path);
  bool has(std::string_view name) const;
  bool has_layout() const;
  Status write_version() const;
  Status raise_version() const;

  util::File directory_;
};

}  // namespace statecache::store
