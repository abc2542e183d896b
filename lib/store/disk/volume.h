// One directory of block files, on a disk or in memory: its lock, its version, its names and its health.
// Thread-safe.
//
// In a store with several volumes, each is watched, so that one which fails costs only its own files. Calls
// to it are timed, and while one is overdue, further ones fail at once.
#pragma once

#include <atomic>
#include <chrono>
#include <future>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "store/index/records.h"
#include "util/files.h"
#include "util/mutex.h"
#include "util/worker_thread.h"

namespace statecache::store {

constexpr uint32_t kFormatVersion = 2;
constexpr std::string_view kFormatFile = "FORMAT";
constexpr std::string_view kLabelFile = "volume";

// A call that takes longer makes its volume count as stalled. A sync may have to wait for many other writes.
constexpr std::chrono::seconds kMaxCallTime{5};
constexpr std::chrono::seconds kMaxSyncTime{15};

struct DiskSpace {
  uint64_t total_bytes = 0;
  uint64_t free_bytes = 0;
};

// Without a measurement, the write itself will tell.
constexpr DiskSpace kUnmeasuredDisk{UINT64_MAX / 256, UINT64_MAX / 256};

class Volume {
 public:
  static constexpr uint32_t kShards = 64;

  // Locks the directory for the life of the result, and changes nothing in it.
  static Result<std::unique_ptr<Volume>> lock(const std::string& path);
  // Stands for a directory that couldn't be opened.
  static std::unique_ptr<Volume> absent(std::string path, const Error& cause);

  // These are for the store's opening, on one thread.

  // Fails with Damaged if the version can't be read, and with VersionMismatch if it is newer.
  Result<uint32_t> version() const;
  bool is_store() const { return has(kFormatFile) || has_layout(); }
  bool has(std::string_view name) const;
  // An older store gets the current version number. A directory that holds something else is refused.
  Status format() const;
  void set_id(VolumeId id) { id_ = id; }
  void start_watching() { is_watched_ = true; }

  VolumeId id() const { return id_; }
  bool is_memory() const { return store::is_memory(id_); }
  uint64_t device() const { return device_; }
  const std::string& path() const { return directory_.path; }
  std::string path_of(std::string_view name) const { return path() + "/" + std::string(name); }
  std::string shard_path(uint32_t shard) const;
  std::string block_path(uint64_t file_id) const;
  static uint32_t shard_of(uint64_t file_id);

  // Creates the directories that are missing.
  Status create_layout() const;
  // The ids of the block files, in order.
  Result<std::vector<uint64_t>> list_blocks() const;
  Status sync_shard(uint32_t shard) const;
  // Syncs everything on the file system at once.
  Status sync_file_system() const;
  DiskSpace space() const;

  // Makes a system call on it, unless it is stalled or gone: that is ErrorCode::Busy.
  template <class Function>
  auto call(const Function& function, std::chrono::seconds limit = kMaxCallTime) const
      -> decltype(function()) {
    if (!is_usable()) {
      return unusable();
    }
    const TimedCall timed(*this, limit);
    return function();
  }

  // Runs the job on the volume's own thread. It may outlast its caller, so it must own what it uses.
  std::future<Status> start(std::function<Status()> job) const { return thread_.start(std::move(job)); }
  // Fails with Busy once the volume is stalled or gone, or another that the job uses. The job then ends by
  // itself.
  Status await(std::future<Status>& job, const Volume* other = nullptr) const;

  // For twice a second: notices overdue calls, and looks whether the directory is still there. Never waits.
  void watch();
  bool is_watched() const { return is_watched_; }
  // Looks now whether a watched directory is still there. If it isn't, it counts as gone.
  Result<bool> check_present() const;
  bool is_usable() const { return !is_gone_ && overdue_calls_ == 0; }
  bool takes_files() const { return is_usable() && !has_failed_write_ && !is_draining_; }
  // It has been gone for so long that its files count as lost.
  bool is_lost() const { return failed_probes_ >= kMaxFailedProbes; }
  bool may_return_soon() const { return is_gone_ && !is_lost() && !is_memory(); }
  bool is_draining() const { return is_draining_; }
  size_t overdue_calls() const { return overdue_calls_; }
  Error unusable() const;
  // For people: "serving", "draining", "read_only", "stalled" or "gone", and the cause of the last three.
  std::pair<std::string, std::string> state() const;

  // It takes no files until a trial write has succeeded.
  void note_failed_write(const Error& cause) const;
  void set_draining(bool is_draining) { is_draining_ = is_draining; }
  // For a lost one whose directory has been made again.
  void note_found();

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr uint32_t kMaxFailedProbes = 10;

  class TimedCall {
   public:
    TimedCall(const Volume& volume, std::chrono::seconds limit);
    TimedCall(const TimedCall&) = delete;
    TimedCall& operator=(const TimedCall&) = delete;
    ~TimedCall();

   private:
    const Volume& volume_;
    std::optional<std::multiset<Clock::time_point>::iterator> deadline_;
  };

  explicit Volume(util::File directory) : directory_(std::move(directory)) {}

  bool has_layout() const;
  Status write_version() const;
  Status raise_version() const;
  void count_overdue_calls() const;
  void probe();

  const util::File directory_;
  VolumeId id_ = 0;
  uint64_t device_ = 0;
  bool is_watched_ = false;

  mutable util::Guarded<std::multiset<Clock::time_point>> deadlines_;
  mutable std::atomic<size_t> overdue_calls_ = 0;
  mutable std::atomic<bool> has_failed_write_ = false;
  mutable util::Guarded<std::string> failure_;
  mutable std::atomic<bool> is_gone_ = false;
  std::atomic<bool> is_draining_ = false;
  std::atomic<bool> is_probing_ = false;
  std::atomic<uint32_t> failed_probes_ = 0;
  mutable util::WorkerThread thread_;  // last, so that it ends first
};

}  // namespace statecache::store
