#include "store/read_ahead.h"

#include <fcntl.h>

#include <algorithm>

namespace statecache::store {
namespace {

constexpr size_t kThreads = 8;  // each waits for the disk, so this is the depth of its queue
constexpr size_t kMaxJobs = 64;
constexpr uint64_t kMinHitBytes = 8 << 20;
constexpr uint64_t kMaxHitBytes = uint64_t{4} << 30;  // more could push its own start out of memory
// A file has its tensors in the manifest's order. So a stripe of every file, and then the next stripe, brings
// layer 0 first.
constexpr uint64_t kStripeBytes = 2 << 20;

}  // namespace

ReadAhead::ReadAhead(const DataDir& dir) : dir_(dir) {
  while (threads_.size() < kThreads) {
    threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }
}

void ReadAhead::start(const std::shared_ptr<const LeasePart>& part) {
  uint64_t bytes = 0;
  for (const LeasePart::Source& source : part->sources) {
    bytes += source.file.bytes;
  }
  const std::lock_guard lock(mutex_);
  if (bytes >= kMinHitBytes && jobs_.size() < kMaxJobs) {
    jobs_.push_back({part});
    has_jobs_.notify_one();
  }
}

// A hit's start is shared by the most prompts, so its end is what goes cold first.
bool ReadAhead::is_cold(const LeasePart& part) const {
  const auto is_absent = [&](const LeasePart::Source& source) {
    const auto file = File::open(dir_.block_path(source.file.id), O_RDONLY);
    return file && !file->is_resident(0, 1);
  };
  return is_absent(part.sources.back()) || is_absent(part.sources[part.sources.size() / 2]);
}

void ReadAhead::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (has_jobs_.wait(lock, stop, [&] { return !jobs_.empty(); }) && !stop.stop_requested()) {
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    const std::shared_ptr<const LeasePart> part = job.part.lock();
    if (part == nullptr) {
      continue;
    }
    if (!job.is_cold) {
      lock.unlock();
      job.is_cold = is_cold(*part);
      lock.lock();
      if (job.is_cold) {
        jobs_.push_back(std::move(job));
        has_jobs_.notify_all();
      }
      continue;
    }

    const auto& sources = part->sources;
    const auto reaches = [&](const LeasePart::Source& source) { return source.file.bytes > job.offset; };
    auto source =
        std::find_if(sources.begin() + static_cast<ptrdiff_t>(job.next_file), sources.end(), reaches);
    if (source == sources.end()) {
      job.offset += kStripeBytes;
      source = std::ranges::find_if(sources, reaches);
    }
    if (source == sources.end() || job.bytes >= kMaxHitBytes) {
      continue;
    }
    const uint64_t offset = job.offset;
    const uint64_t bytes = std::min(kStripeBytes, source->file.bytes - offset);
    job.next_file = source - sources.begin() + 1;
    job.bytes += bytes;
    // At the back, so that hits take turns.
    jobs_.push_back(std::move(job));
    lock.unlock();
    if (const auto file = File::open(dir_.block_path(source->file.id), O_RDONLY)) {
      (void)file->bring_into_cache(offset, bytes);
    }
    lock.lock();
  }
}

}  // namespace statecache::store
