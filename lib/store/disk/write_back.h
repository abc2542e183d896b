// Starts finished files on their way to the disk, so that a later sync has less to wait for. Thread-safe. It
// has a thread of its own, since starting waits whenever the disk's queue is full. It is only a hint.
#pragma once

#include "store/disk/data_dir.h"
#include "store/index/records.h"
#include "util/worker_thread.h"

namespace statecache::store {

class WriteBack {
 public:
  explicit WriteBack(const DataDir& dir) : dir_(dir) {}

  // Never waits.
  void start(const FileInfo& file);

 private:
  const DataDir& dir_;
  std::atomic<size_t> queued_ = 0;
  util::WorkerThread thread_;  // last, so that it ends first
};

}  // namespace statecache::store
