#include "store/disk/file_deleter.h"

#include <algorithm>

#include "util/log.h"
#include "util/scheduling.h"

namespace statecache::store {

void FileDeleter::remove(const std::vector<DeadFile>& files) {
  for (size_t thread = 0; thread < threads_.size(); ++thread) {
    std::vector<DeadFile> share;
    std::ranges::copy_if(files, std::back_inserter(share),
                         [&](const DeadFile& file) { return file.id % threads_.size() == thread; });
    remove_in_order(std::move(share));
  }
}

void FileDeleter::remove_in_order(std::vector<DeadFile> files) {
  if (files.empty()) {
    return;
  }
  {
    const util::MutexLock lock(mutex_);
    queued_ += files.size();
  }
  util::WorkerThread& thread = threads_[files.front().id % threads_.size()];
  thread.post([this, files = std::move(files)] {
    util::yield_to_short_work();
    for (const DeadFile& file : files) {
      delete_now(file);
    }
  });
}

void FileDeleter::delete_now(const DeadFile& file) {
  if (const Status removed = util::remove_file(dir_.block_path(file.id)); !removed) {
    log::warning("{}", removed.error().message);
  }
  on_deleted_(file.disk_bytes);
  {
    const util::MutexLock lock(mutex_);
    ++deleted_;
  }
  progress_.notify_all();
}

bool FileDeleter::wait_for_one(util::CondVar::Clock::time_point deadline) {
  const util::MutexLock lock(mutex_);
  const uint64_t before = deleted_;
  while (deleted_ == before && queued_ > before && progress_.wait_until(mutex_, deadline)) {
  }
  return deleted_ > before;
}

void FileDeleter::wait_for_all() {
  for (util::WorkerThread& thread : threads_) {
    thread.call([] {});
  }
}

}  // namespace statecache::store
