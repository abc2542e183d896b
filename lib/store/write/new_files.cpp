#include "store/write/new_files.h"

#include <fcntl.h>

#include "store/requests.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {

Status FileAllocator::prepare() {
  if (budget_.should_measure_overhead()) {
    budget_.set_overhead(dir_.measure_overhead_bytes());
  }
  if (committer_.summary().unsynced_bytes > kMaxUnsyncedBytes) {
    SC_TRY(syncer_.sync_puts());
  }
  return check_disk();
}

Status FileAllocator::check_disk() {
  budget_.set_disk_space(dir_.space());
  return health_.check_writable();
}

NewFiles::NewFiles(FileAllocator& allocator, std::string namespace_name, size_t count)
    : allocator_(allocator),
      reservation_{std::move(namespace_name)},
      first_id_(allocator.ids_.take(count)),
      states_(count) {}

NewFiles::~NewFiles() {
  std::vector<DeadFile> dead;
  for (size_t file = 0; file < states_.size(); ++file) {
    if (states_[file] == State::Created) {
      dead.push_back({id_of(file)});
    }
  }
  const uint64_t bytes = allocator_.budget_.cancel(reservation_);
  if (dead.empty()) {
    allocator_.budget_.note_deleted(bytes);
  } else {
    dead.back().disk_bytes = bytes;
    allocator_.deleter_.remove_in_order(std::move(dead));
  }
}

Status NewFiles::reserve(uint64_t bytes) {
  SC_TRY(allocator_.budget_.reserve(reservation_, bytes));
  if (const Surplus surplus = allocator_.budget_.surplus();
      surplus.is_due() || surplus.headroom_lacking > 0) {
    allocator_.committer_.wake();
  }
  return {};
}

Status NewFiles::claim(uint64_t bytes) {
  using Clock = std::chrono::steady_clock;
  std::optional<Clock::time_point> deadline;
  for (auto outcome = Evictor::Outcome::More;;) {
    SC_ASSIGN(const bool has_room, allocator_.budget_.claim(reservation_, bytes));
    if (has_room) {
      return {};
    }
    deadline = deadline.value_or(Clock::now() + kMaxWait);
    if (Clock::now() >= *deadline) {
      return util::fail(ErrorCode::Busy, "no room was made within {} s; try again shortly", kMaxWait.count());
    }
    if (allocator_.deleter_.wait_for_one(*deadline)) {
      outcome = Evictor::Outcome::More;
    } else if (outcome == Evictor::Outcome::Stuck) {
      // The last deletion may have ended just after the claim above.
      SC_ASSIGN(const bool has_room_now, allocator_.budget_.claim(reservation_, bytes));
      return has_room_now
                 ? Status()
                 : util::fail(ErrorCode::NoSpace, "it needs {} more, and nothing more can be evicted",
                              util::format_bytes(bytes));
    } else if ((outcome = allocator_.committer_.evict()) == Evictor::Outcome::Loading) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
}

Result<util::File> NewFiles::open(size_t file) {
  const int flags = O_WRONLY | (states_[file] == State::Absent ? O_CREAT | O_EXCL : 0);
  auto opened = util::File::open(allocator_.dir_.block_path(id_of(file)), flags);
  if (opened) {
    states_[file] = State::Created;
  } else if (opened.error().code == ErrorCode::Damaged) {
    // Someone has deleted a directory, and the next put needn't fail too.
    (void)allocator_.dir_.create_layout();
    return Error{ErrorCode::Io, opened.error().message};
  }
  return opened;
}

Result<FinishedFile> NewFiles::finish(const util::File& file, uint64_t offset, Footer footer) {
  SC_ASSIGN(const FileInfo info, finish_block_file(file, offset, footer));
  allocator_.write_back_.start(info);
  return FinishedFile{info, std::make_shared<const Footer>(std::move(footer))};
}

void NewFiles::keep(std::span<const ExtentPtr> extents) {
  uint64_t bytes = 0;
  for (const ExtentPtr& extent : extents) {
    states_[extent->file.id - first_id_] = State::Kept;
    bytes += extent->disk_bytes();
  }
  allocator_.budget_.settle(reservation_, bytes);
}

}  // namespace statecache::store
