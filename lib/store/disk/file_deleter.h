// Deletes block files on threads of its own, so that nobody who removes one waits for the file system.
// Thread-safe. A file that stays behind is deleted at the next start.
#pragma once

#include <functional>
#include <vector>

#include "store/disk/data_dir.h"
#include "util/mutex.h"
#include "util/worker_thread.h"

namespace statecache::store {

struct DeadFile {
  VolumeId volume = 0;
  uint64_t id = 0;
  uint64_t disk_bytes = 0;
};

class FileDeleter {
 public:
  using OnDeleted = std::function<void(const DeadFile& file)>;

  // `on_deleted` is called on those threads, for each file.
  FileDeleter(const DataDir& dir, OnDeleted on_deleted)
      : dir_(dir),
        on_deleted_(std::move(on_deleted)),
        counts_(dir.volumes().size()),
        threads_(dir.volumes().size() * kThreadsPerVolume) {}

  void remove(const std::vector<DeadFile>& files);
  // For files of one volume whose sizes are known only in sum, which the last one carries.
  void remove_in_order(std::vector<DeadFile> files);

  // Deletes the files again whose disk was away, if it is back.
  void retry_missed();
  // Ready once no deletion of that file waits, so that it can be created again.
  std::shared_future<void> when_settled(VolumeId volume, uint64_t id);

  // Waits until one more of that volume's files is gone. False if none is queued, or at the deadline.
  bool wait_for_one(VolumeId volume, util::CondVar::Clock::time_point deadline);
  // Waits for the files that are queued now, apart from those on a stalled disk.
  void wait_for_all();

 private:
  // A deletion frees the file's pages and may wait for the disk, so one thread couldn't keep up with many
  // writers.
  static constexpr size_t kThreadsPerVolume = 4;

  struct Count {
    uint64_t queued = 0;
    uint64_t deleted = 0;
  };

  size_t thread_of(const DeadFile& file) const;
  void delete_now(const DeadFile& file);

  const DataDir& dir_;
  const OnDeleted on_deleted_;
  util::Mutex mutex_;
  util::CondVar progress_;
  std::vector<Count> counts_ SC_GUARDED_BY(mutex_);  // for each volume
  std::vector<DeadFile> missed_ SC_GUARDED_BY(mutex_);
  std::vector<util::WorkerThread> threads_;  // last, so that they end first
};

}  // namespace statecache::store
