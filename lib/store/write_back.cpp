#include "store/write_back.h"

#include <fcntl.h>

#include "store/files.h"

namespace statecache::store {
namespace {

constexpr uint64_t kMinFileBytes =
    4 << 20;  // the syncer does better with smaller ones, by taking them together
constexpr size_t kMaxFiles = 1024;

}  // namespace

WriteBack::WriteBack(const DataDir& dir)
    : dir_(dir), thread_([this](const std::stop_token& stop) { work(stop); }) {}

void WriteBack::start(const FileInfo& file) {
  const std::lock_guard lock(mutex_);
  if (file.bytes >= kMinFileBytes && file_ids_.size() < kMaxFiles) {
    file_ids_.push_back(file.id);
    has_files_.notify_one();
  }
}

void WriteBack::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (has_files_.wait(lock, stop, [&] { return !file_ids_.empty(); }) && !stop.stop_requested()) {
    const uint64_t file_id = file_ids_.front();
    file_ids_.pop_front();
    lock.unlock();
    // This doesn't wait for the outcome, so a failure is left for the file's sync to report.
    if (const auto file = File::open(dir_.block_path(file_id), O_RDONLY)) {
      ::sync_file_range(file->fd.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
    }
    lock.lock();
  }
}

}  // namespace statecache::store
