// Brings a hit's files into the page cache before the engine asks for them. Thread-safe. It is only a hint,
// so it drops what it has no room for, and leaves faults for the read to find.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "store/data_dir.h"
#include "store/leases.h"

namespace statecache::store {

class ReadAhead {
 public:
  explicit ReadAhead(const DataDir& dir);

  // Never waits for the disk. The work ends with the lease.
  void start(const std::shared_ptr<const LeasePart>& part);

 private:
  struct Job {
    std::weak_ptr<const LeasePart> part;
    bool is_cold = false;  // else that is yet to be seen
    uint64_t offset = 0;   // of the stripe that is due
    size_t next_file = 0;
    uint64_t bytes = 0;
  };

  void work(const std::stop_token& stop);
  bool is_cold(const LeasePart& part) const;

  const DataDir& dir_;
  std::mutex mutex_;
  std::condition_variable_any has_jobs_;
  std::deque<Job> jobs_;
  std::vector<std::jthread> threads_;  // last, so that they stop first
};

}  // namespace statecache::store
