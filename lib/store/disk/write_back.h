// Starts finished files on their way to the disk, so that a later sync has less to wait for. Thread-safe. It
// has threads of its own, since starting waits whenever the disk's queue is full. It is only a hint.
#pragma once

#include <array>

#include "store/disk/data_dir.h"
#include "store/index/records.h"
#include "util/worker_thread.h"

namespace statecache::store {

class WriteBack {
 public:
  explicit WriteBack(const DataDir& dir) : dir_(dir), disks_(dir.volumes().size()) {}

  // Never waits.
  void start(VolumeId volume, const FileInfo& file);

 private:
  struct Disk {
    std::atomic<size_t> queued = 0;
    std::array<util::WorkerThread, 4> threads;  // last, so that they end first
  };

  const DataDir& dir_;
  std::vector<Disk> disks_;
};

}  // namespace statecache::store
