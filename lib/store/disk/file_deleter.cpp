#include "store/disk/file_deleter.h"

#include <map>

#include "util/log.h"
#include "util/scheduling.h"

namespace statecache::store {

size_t FileDeleter::thread_of(const DeadFile& file) const {
  return dir_.place_of(file.volume) * kThreadsPerVolume + file.id % kThreadsPerVolume;
}

void FileDeleter::remove(const std::vector<DeadFile>& files) {
  std::map<size_t, std::vector<DeadFile>> by_thread;
  for (const DeadFile& file : files) {
    by_thread[thread_of(file)].push_back(file);
  }
  for (auto& [thread, own] : by_thread) {
    remove_in_order(std::move(own));
  }
}

void FileDeleter::remove_in_order(std::vector<DeadFile> files) {
  if (files.empty()) {
    return;
  }
  {
    const util::MutexLock lock(mutex_);
    counts_[dir_.place_of(files.front().volume)].queued += files.size();
  }
  util::WorkerThread& thread = threads_[thread_of(files.front())];
  thread.post([this, files = std::move(files)] {
    util::yield_to_short_work();
    for (const DeadFile& file : files) {
      delete_now(file);
    }
  });
}

void FileDeleter::delete_now(const DeadFile& file) {
  const Volume& volume = dir_.volume(file.volume);
  const auto remove = [&] { return util::remove_file(volume.block_path(file.id)); };
  // A stalled disk may come back, and must not keep the file then.
  const Status removed = volume.is_usable() ? volume.call(remove, kMaxSyncTime) : remove();
  if (!removed && volume.is_usable()) {
    log::warning("{}", removed.error().message);
  }
  const bool was_away = dir_.has_several() && !volume.is_lost() && !volume.has(kLabelFile);
  on_deleted_(file);
  {
    const util::MutexLock lock(mutex_);
    if (was_away) {
      missed_.push_back({file.volume, file.id});
    }
    ++counts_[dir_.place_of(file.volume)].deleted;
  }
  progress_.notify_all();
}

void FileDeleter::retry_missed() {
  std::vector<DeadFile> missed;
  {
    const util::MutexLock lock(mutex_);
    missed.swap(missed_);
  }
  remove(missed);
}

std::shared_future<void> FileDeleter::when_settled(VolumeId volume, uint64_t id) {
  retry_missed();
  return threads_[thread_of({volume, id})].start([] {});
}

bool FileDeleter::wait_for_one(VolumeId volume, util::CondVar::Clock::time_point deadline) {
  const util::MutexLock lock(mutex_);
  const Count& count = counts_[dir_.place_of(volume)];
  const uint64_t before = count.deleted;
  while (count.deleted == before && count.queued > before && progress_.wait_until(mutex_, deadline)) {
  }
  return count.deleted > before;
}

void FileDeleter::wait_for_all() {
  for (size_t thread = 0; thread < threads_.size(); ++thread) {
    if (const Volume& volume = *dir_.volumes()[thread / kThreadsPerVolume]; volume.is_usable()) {
      std::future<Status> reached = threads_[thread].start([] { return Status(); });
      (void)volume.await(reached);
    }
  }
}

}  // namespace statecache::store
