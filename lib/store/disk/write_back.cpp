#include "store/disk/write_back.h"

#include "store/disk/volume_file.h"
#include "util/scheduling.h"

namespace statecache::store {
namespace {

// The syncer does better with smaller ones, by taking them together.
constexpr uint64_t kMinFileBytes = 4 << 20;
constexpr size_t kMaxQueuedFiles = 1024;

}  // namespace

void WriteBack::start(VolumeId volume, const FileInfo& file) {
  Disk& disk = disks_[dir_.place_of(volume)];
  if (is_memory(volume) || file.bytes < kMinFileBytes || disk.queued >= kMaxQueuedFiles) {
    return;
  }
  ++disk.queued;
  disk.threads[file.id % disk.threads.size()].post([this, &disk, volume, file_id = file.id] {
    util::yield_to_short_work();
    // A failure is left for the file's sync to report.
    if (const auto opened = VolumeFile::open(dir_.volume(volume), file_id)) {
      opened->start_write_back();
    }
    --disk.queued;
  });
}

}  // namespace statecache::store
