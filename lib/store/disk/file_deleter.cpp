#include "store/disk/file_deleter.h"

#include "util/log.h"

namespace statecache::store {

void FileDeleter::remove(std::vector<DeadFile> files) {
  if (files.empty()) {
    return;
  }
  {
    const util::MutexLock lock(mutex_);
    queued_ += files.size();
  }
  thread_.post([this, files = std::move(files)] {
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
  thread_.call([] {});
}

}  // namespace statecache::store
