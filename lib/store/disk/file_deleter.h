// Deletes block files on threads of its own, so that nobody who removes one waits for the file system.
// Thread-safe. A file that stays behind is deleted at the next start.
#pragma once

#include <array>
#include <functional>

#include "store/disk/data_dir.h"
#include "util/worker_thread.h"

namespace statecache::store {

struct DeadFile {
  uint64_t id = 0;
  uint64_t disk_bytes = 0;
};

class FileDeleter {
 public:
  // `on_deleted` is called on those threads, with each file's size.
  FileDeleter(const DataDir& dir, std::function<void(uint64_t disk_bytes)> on_deleted)
      : dir_(dir), on_deleted_(std::move(on_deleted)) {}

  void remove(const std::vector<DeadFile>& files);
  // For files whose sizes are known only in sum, which the last one carries.
  void remove_in_order(std::vector<DeadFile> files);

  // Waits until one more file is gone. False if none is queued, or at the deadline.
  bool wait_for_one(util::CondVar::Clock::time_point deadline);
  // Waits for the files that are queued now.
  void wait_for_all();

 private:
  void delete_now(const DeadFile& file);

  const DataDir& dir_;
  const std::function<void(uint64_t)> on_deleted_;
  util::Mutex mutex_;
  util::CondVar progress_;
  uint64_t queued_ SC_GUARDED_BY(mutex_) = 0;
  uint64_t deleted_ SC_GUARDED_BY(mutex_) = 0;
  // A deletion frees the file's pages and may wait for the disk, so one thread couldn't keep up with many
  // writers. They are last, so that they end first.
  std::array<util::WorkerThread, 4> threads_;
};

}  // namespace statecache::store
