// Starts finished files on their way to the disk, so that a later sync has less to wait for. Thread-safe. It
// has a thread of its own, since starting waits whenever the disk's queue is full. It is only a hint.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "store/data_dir.h"
#include "store/records.h"

namespace statecache::store {

class WriteBack {
 public:
  explicit WriteBack(const DataDir& dir);

  // Never waits.
  void start(const FileInfo& file);

 private:
  void work(const std::stop_token& stop);

  const DataDir& dir_;
  std::mutex mutex_;
  std::condition_variable_any has_files_;
  std::deque<uint64_t> file_ids_;
  std::jthread thread_;  // last, so that it stops first
};

}  // namespace statecache::store
