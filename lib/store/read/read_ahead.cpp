#include "store/read/read_ahead.h"

#include "store/disk/block_file.h"

namespace statecache::store {
namespace {

constexpr size_t kThreadsPerDisk = 8;  // each waits for the disk, so this is the depth of its queue
constexpr size_t kMaxThreads = 64;
constexpr size_t kMaxJobs = 64;
constexpr uint64_t kMinHitBytes = 8 << 20;
constexpr uint64_t kMaxHitBytes = uint64_t{4} << 30;  // more could push its own start out of memory
// A block has its tensors in the manifest's order. So a stripe of every file, and then the next stripe,
// brings layer 0 first.
constexpr uint64_t kStripeBytes = 2 << 20;

// A hit's start is shared by the most prompts, so its end is what goes cold first.
bool is_cold(const DataDir& dir, const LeasePart& part) {
  const auto is_absent = [&](const FileRange& range) {
    const auto file = open_block_file(dir, *range.extent);
    return file && !file->is_resident(0, 1);
  };
  // An end in the memory tier says nothing of the rest.
  const auto last = std::find_if(part.ranges.rbegin(), part.ranges.rend(),
                                 [](const FileRange& range) { return !range.extent->is_in_memory(); });
  const auto count = static_cast<size_t>(part.ranges.rend() - last);
  return count > 0 && (is_absent(*last) || is_absent(part.ranges[count / 2]));
}

}  // namespace

ReadAhead::ReadAhead(const DataDir& dir) : dir_(dir) {
  const auto disks = static_cast<size_t>(std::ranges::count(dir.volumes(), false, &Volume::is_memory));
  while (threads_.size() < std::min(kThreadsPerDisk * disks, kMaxThreads)) {
    threads_.emplace_back([this] {
      while (std::optional<Job> job = take()) {
        step(*std::move(job));
      }
    });
  }
}

ReadAhead::~ReadAhead() {
  {
    const util::MutexLock lock(mutex_);
    is_stopping_ = true;
  }
  has_jobs_.notify_all();
}

void ReadAhead::start(const LeasePtr& lease) {
  for (const LeasePart& part : lease->parts) {
    uint64_t bytes = 0;
    for (const FileRange& range : part.ranges) {
      bytes += range.extent->is_batch() ? 0 : range.extent->file.bytes;
    }
    if (bytes >= kMinHitBytes) {
      put_back({std::shared_ptr<const LeasePart>(lease, &part), &part});
    }
  }
}

void ReadAhead::prefetch(LeasePart files) {
  const auto part = std::make_shared<const LeasePart>(std::move(files));
  put_back({.part = part, .is_by_file = true, .own_part = part});
}

void ReadAhead::follow(const LeasePart& part, const ReadRequest& read) {
  if (!read.warm || read.tensors.size() <= std::max<size_t>(2, part.manifest.tensors().size() / 8)) {
    return;
  }
  const util::MutexLock lock(mutex_);
  for (Job& job : jobs_) {
    if (job.id == &part && !job.is_by_file) {
      job = {job.part, job.id, true, job.is_cold};
    }
  }
}

std::optional<ReadAhead::Job> ReadAhead::take() {
  const util::MutexLock lock(mutex_);
  while (jobs_.empty() && !is_stopping_) {
    has_jobs_.wait(mutex_);
  }
  if (is_stopping_) {
    return std::nullopt;
  }
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  return job;
}

// At the back, so that hits take turns.
void ReadAhead::put_back(Job job) {
  {
    const util::MutexLock lock(mutex_);
    if (job.is_cold || jobs_.size() < (job.own_part ? kMaxJobs / 2 : kMaxJobs)) {
      jobs_.push_back(std::move(job));
    }
  }
  has_jobs_.notify_one();
}

void ReadAhead::step(Job job) {
  std::shared_ptr<const LeasePart> part = job.part.lock();
  if (part == nullptr || !(job.is_cold = job.is_cold || job.own_part || is_cold(dir_, *part))) {
    return;
  }
  const std::vector<FileRange>& ranges = part->ranges;
  const auto reaches = [&](const FileRange& range) { return range.extent->file.bytes > job.offset; };
  // File by file, it takes as many at a time as there are volumes, so that every disk is busy.
  const size_t width = job.is_by_file ? dir_.volumes().size() : ranges.size();
  const auto at = [&](size_t place) {
    return ranges.begin() + static_cast<ptrdiff_t>(std::min(place, ranges.size()));
  };
  const auto end = at(job.first_file + width);
  auto range = std::find_if(at(job.next_file), end, reaches);
  if (range == end) {
    job.offset += kStripeBytes;
    range = std::find_if(at(job.first_file), end, reaches);
  }
  if (range == end) {
    job.first_file += width;
    job.offset = 0;
    range = at(job.first_file);
  }
  if (range == ranges.end() || job.bytes >= kMaxHitBytes) {
    return;
  }
  const ExtentPtr extent = range->extent;
  const FileInfo& file = extent->file;
  const uint64_t offset = job.offset;
  const uint64_t bytes = std::min(kStripeBytes, file.bytes - offset);
  job.next_file = range - ranges.begin() + 1;
  job.bytes += bytes;
  // Another thread takes the next stripe meanwhile, and a stalled disk doesn't keep the lease alive.
  put_back(std::move(job));
  part.reset();
  if (const auto opened = open_block_file(dir_, *extent)) {
    (void)opened->bring_into_cache(offset, bytes);
  }
}

}  // namespace statecache::store
