#include "store/write/new_files.h"

#include <fcntl.h>

#include "store/requests.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {

namespace {

Error nothing_to_evict(uint64_t bytes) {
  return util::fail(ErrorCode::NoSpace, "it needs {} more, and nothing more can be evicted",
                    util::format_bytes(bytes));
}

}  // namespace

Status FileAllocator::prepare() {
  if (budget_.should_measure_overhead()) {
    budget_.set_overhead(dir_.home().id(), dir_.measure_overhead_bytes());
  }
  if (committer_.summary().unsynced_bytes > kMaxUnsyncedBytes) {
    SC_TRY(syncer_.sync_puts());
  }
  return check_disk();
}

Status FileAllocator::check_disk() {
  measure_space();
  return health_.check_writable();
}

void FileAllocator::measure_space() {
  std::vector<VolumeReading> readings;
  readings.reserve(dir_.volumes().size());
  for (const std::unique_ptr<Volume>& volume : dir_.volumes()) {
    // Directories on one file system share its free space.
    const auto sharers =
        static_cast<uint64_t>(std::ranges::count(dir_.volumes(), volume->device(), &Volume::device));
    const DiskSpace space = volume->space();
    readings.push_back({space, volume->takes_files(), volume->is_draining(), sharers});
  }
  budget_.set_readings(readings);
}

NewFiles::NewFiles(FileAllocator& allocator, std::string namespace_name, size_t count)
    : allocator_(allocator),
      reservation_{std::move(namespace_name)},
      first_id_(allocator.ids_.take(count)),
      files_(count) {}

NewFiles::NewFiles(FileAllocator& allocator, const Extent& moving)
    : allocator_(allocator),
      reservation_{moving.model->scope.namespace_name, true},
      first_id_(moving.file.id),
      files_(1) {
  allocator_.budget_.reserve_move(reservation_, moving.disk_bytes());
}

NewFiles::~NewFiles() {
  allocator_.budget_.cancel(reservation_);
  for (const auto& [volume, own] : reservation_.space.volumes) {
    std::vector<DeadFile> dead;
    for (size_t file = 0; file < files_.size(); ++file) {
      if (files_[file].state == State::Created && files_[file].volume == volume) {
        dead.push_back({volume, id_of(file)});
      }
    }
    if (dead.empty()) {
      allocator_.budget_.note_deleted(volume, own.claimed_bytes);
    } else {
      dead.back().disk_bytes = own.claimed_bytes;
      allocator_.deleter_.remove_in_order(std::move(dead));
    }
  }
}

Status NewFiles::admit_to_disk(uint64_t bytes) {
  if (allocator_.dir_.has_memory()) {
    SC_TRY(allocator_.budget_.check_fits_disks(bytes + allocator_.committer_.summary().pinned_bytes));
  }
  if (!allocator_.budget_.limits_writes()) {
    return {};
  }
  std::optional<float> chance;
  if (const std::optional<uint64_t> key = intent_.first_key) {
    chance = allocator_.committer_.call([&](Catalog& catalog) { return catalog.evictor().chance_of(*key); });
  }
  if (!allocator_.budget_.may_write(bytes, chance)) {
    return util::fail(ErrorCode::NoSpace, "what is left of disk_write_budget is kept for likelier hits");
  }
  return {};
}

Status NewFiles::reserve(uint64_t bytes, const WriteIntent& intent) {
  intent_ = intent;
  const bool may_use_memory = !intent.needs_disk && allocator_.dir_.has_several();
  const Tier tier = may_use_memory ? allocator_.budget_.tier_for(bytes) : Tier::Disk;
  SC_TRY(tier == Tier::Disk ? admit_to_disk(bytes) : Status());
  SC_TRY(allocator_.budget_.reserve(reservation_, tier, bytes));
  if (const Surplus surplus = allocator_.budget_.surplus();
      surplus.is_due() || surplus.is_memory_short || surplus.headroom_lacking > 0) {
    allocator_.committer_.wake();
  }
  return {};
}

Result<bool> NewFiles::wait_for_room(const std::function<Result<bool>()>& attempt,
                                     std::optional<VolumeId> volume) {
  using Clock = std::chrono::steady_clock;
  using Outcome = Evictor::Outcome;
  std::optional<Clock::time_point> deadline;
  for (auto outcome = Outcome::More;;) {
    if (auto has_room = attempt(); !has_room || *has_room) {
      return has_room;
    }
    deadline = deadline.value_or(Clock::now() + kMaxWait);
    if (Clock::now() >= *deadline) {
      return util::fail(ErrorCode::Busy, "no room was made within {} s; try again shortly", kMaxWait.count());
    }
    // The Mover can't wait for itself.
    const bool is_stuck = outcome == Outcome::Stuck || (outcome == Outcome::Moving && reservation_.is_move) ||
                          (outcome == Outcome::Done && !volume);
    if (volume &&
        allocator_.deleter_.wait_for_one(*volume, std::min(*deadline, Clock::now() + kMaxCallTime))) {
      outcome = Outcome::More;
    } else if (is_stuck) {
      return attempt();  // the last deletion may have ended just after the attempt above
    } else if (outcome = allocator_.committer_.evict();
               outcome == Outcome::Loading || outcome == Outcome::Moving) {
      if (auto has_room = attempt(); !has_room || *has_room) {
        return has_room;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(outcome == Outcome::Loading ? 5 : 1));
    }
  }
}

Status NewFiles::place(size_t file, uint64_t bytes) {
  const auto attempt = [&]() -> Result<bool> {
    SC_ASSIGN(files_[file].volume, allocator_.budget_.place(reservation_, bytes));
    return files_[file].volume.has_value();
  };
  SC_ASSIGN(bool is_placed, wait_for_room(attempt, std::nullopt));
  // All in the memory is in use, or the memory has failed.
  if (const auto rest = is_placed ? std::nullopt : allocator_.budget_.expected_in_memory(reservation_)) {
    SC_TRY(admit_to_disk(std::max(*rest, bytes)));
    allocator_.budget_.redirect_to_disk(reservation_);
    SC_ASSIGN(is_placed, wait_for_room(attempt, std::nullopt));
  }
  return is_placed ? Status() : nothing_to_evict(bytes);
}

Status NewFiles::claim(size_t file, uint64_t bytes) {
  const VolumeId volume = volume_of(file);
  SC_ASSIGN(const bool has_room,
            wait_for_room([&] { return allocator_.budget_.claim(reservation_, volume, bytes); }, volume));
  return has_room ? Status() : nothing_to_evict(bytes);
}

Result<VolumeFile> NewFiles::open(size_t file) {
  const int flags = files_[file].state == State::Absent ? O_CREAT | O_EXCL : 0;
  SC_ASSIGN(VolumeFile opened,
            VolumeFile::open_for_writing(allocator_.dir_.volume(volume_of(file)), id_of(file), flags));
  note_created(file);
  return opened;
}

Result<FinishedFile> NewFiles::finish(const VolumeFile& file, uint64_t offset, Footer footer) {
  SC_ASSIGN(const FileInfo info, finish_block_file(file, offset, footer));
  allocator_.write_back_.start(file.volume().id(), info);
  return FinishedFile{info, std::make_shared<const Footer>(std::move(footer)), file.volume().id()};
}

void NewFiles::keep(std::span<const ExtentPtr> extents) {
  for (const ExtentPtr& extent : extents) {
    files_[extent->file.id - first_id_].state = State::Kept;
  }
  allocator_.budget_.settle(reservation_, extents);
}

}  // namespace statecache::store
