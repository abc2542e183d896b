// Brings a hit's files into the page cache before the engine asks for them. Thread-safe. It is only a hint,
// so it drops what it has no room for, and leaves faults for the read to find.
#pragma once

#include <deque>
#include <thread>

#include "store/disk/data_dir.h"
#include "store/read/lease_table.h"

namespace statecache::store {

class ReadAhead {
 public:
  explicit ReadAhead(const DataDir& dir);
  ~ReadAhead();

  // Never waits for the disk. The work ends with the lease.
  void start(const LeasePtr& lease);
  // For files that nobody holds. It leaves half of its room to hits.
  void prefetch(LeasePart files);
  // It starts in the order of a reader that goes layer by layer. A read of many tensors shows that this one
  // goes file by file.
  void follow(const LeasePart& part, const ReadRequest& read);

 private:
  struct Job {
    std::weak_ptr<const LeasePart> part;
    const LeasePart* id = nullptr;
    bool is_by_file = false;
    bool is_cold = false;   // false until its files are found to be out of the page cache
    uint64_t offset = 0;    // of the stripe that is due
    size_t first_file = 0;  // of those that it is striping through
    size_t next_file = 0;
    uint64_t bytes = 0;
    std::shared_ptr<const LeasePart> own_part;  // of a prefetch
  };

  // Waits for one. Nothing once it is stopping.
  std::optional<Job> take();
  void put_back(Job job);
  void step(Job job);

  const DataDir& dir_;
  util::Mutex mutex_;
  util::CondVar has_jobs_;
  std::deque<Job> jobs_ SC_GUARDED_BY(mutex_);
  bool is_stopping_ SC_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;  // last, so that they end first
};

}  // namespace statecache::store
