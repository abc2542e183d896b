#include "store/disk/write_back.h"

#include <fcntl.h>

#include "util/scheduling.h"

namespace statecache::store {
namespace {

// The syncer does better with smaller ones, by taking them together.
constexpr uint64_t kMinFileBytes = 4 << 20;
constexpr size_t kMaxQueuedFiles = 1024;

}  // namespace

void WriteBack::start(const FileInfo& file) {
  if (file.bytes < kMinFileBytes || queued_ >= kMaxQueuedFiles) {
    return;
  }
  ++queued_;
  threads_[file.id % threads_.size()].post([this, file_id = file.id] {
    util::yield_to_short_work();
    // This doesn't wait for the outcome, so a failure is left for the file's sync to report.
    if (const auto opened = util::File::open(dir_.block_path(file_id), O_RDONLY)) {
      ::sync_file_range(opened->fd.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
    }
    --queued_;
  });
}

}  // namespace statecache::store
