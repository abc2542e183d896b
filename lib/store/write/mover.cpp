#include "store/write/mover.h"

#include <fcntl.h>

#include <algorithm>
#include <deque>

#include "store/requests.h"
#include "util/fail.h"
#include "util/log.h"
#include "util/scheduling.h"
#include "util/try.h"

namespace statecache::store {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kMoveCheckInterval{250};
constexpr uint64_t kBatchBytesPerVolume = 64 << 20;
// A move that fails is tried again, since another disk may take the file.
constexpr int kMaxAttempts = 3;

// Damaged is the source's fault.
Status copy_file(const Volume& from, const Volume& to, const FileInfo& file) {
  util::yield_to_short_work();
  SC_ASSIGN(const VolumeFile source, VolumeFile::open(from, file.id));
  SC_ASSIGN(const VolumeFile copy, VolumeFile::open_for_writing(to, file.id, O_CREAT | O_TRUNC));
  SC_TRY(source.copy_to(copy, file.bytes));
  copy.start_write_back();
  return {};
}

Status sync_file(const Volume& volume, uint64_t file_id) {
  SC_ASSIGN(const VolumeFile copy, VolumeFile::open_for_writing(volume, file_id, 0));
  SC_TRY(copy.sync());
  return volume.sync_shard(Volume::shard_of(file_id));
}

}  // namespace

struct Mover::Move {
  Move(ExtentPtr moving, FileAllocator& allocator, RefTracker& tracker)
      : extent(std::move(moving)), refs(tracker), files(allocator, *extent) {}

  const ExtentPtr extent;
  ExtentRefs refs;
  NewFiles files;
  Status status;
  std::future<Status> step;
};

Mover::Mover(const DataDir& dir, const ExtentMap& map, SpaceBudget& budget, RefTracker& refs,
             FileAllocator& allocator, Committer& committer, FileDeleter& deleter, DiskHealth& health)
    : dir_(dir),
      map_(map),
      budget_(budget),
      refs_(refs),
      allocator_(allocator),
      committer_(committer),
      deleter_(deleter),
      health_(health) {
  if (dir.has_several()) {
    thread_ = std::thread([this] { run(); });
  }
}

Mover::~Mover() {
  is_stopping_ = true;
  committer_.moves_due().signal();
  if (thread_.joinable()) {
    thread_.join();
  }
}

void Mover::run() {
  while (!is_stopping_) {
    relieve_disks();
    if (!move_some()) {
      committer_.moves_due().wait_until(Clock::now() + kMoveCheckInterval);
    }
  }
}

void Mover::relieve_disks() {
  for (const std::unique_ptr<Volume>& disk : dir_.volumes()) {
    uint64_t wanted = std::min(budget_.excess_bytes(disk->id()), kBatchBytesPerVolume);
    if (wanted == 0 || !disk->is_usable() || budget_.surplus().moving_bytes > kBatchBytesPerVolume) {
      continue;
    }
    for (size_t tried = 0; tried < ExtentMap::kShards && wanted > 0; ++tried) {
      std::vector<ExtentPtr> extents = map_.extents_in(next_shard_++ % ExtentMap::kShards);
      std::erase_if(extents, [&](const ExtentPtr& extent) { return extent->volume != disk->id(); });
      if (extents.empty()) {
        continue;
      }
      committer_.call([&](Catalog& catalog) {
        for (const ExtentPtr& extent : extents) {
          if (wanted > 0 && !extent->refs.is_removed() && !extent->tree.is_moving) {
            catalog.evictor().move_away(*extent);
            wanted = minus(wanted, extent->disk_bytes());
          }
        }
      });
    }
  }
}

Status Mover::begin(Move& move) {
  if (!move.refs.add(move.extent)) {
    return Error{ErrorCode::LeaseGone, "it was removed"};
  }
  SC_TRY(health_.check_writable());
  SC_TRY(move.files.place(0, move.extent->disk_bytes()));
  const Volume& from = dir_.volume(move.extent->volume);
  const Volume& to = dir_.volume(move.files.volume_of(0));
  if (&from == &to) {
    return Error{ErrorCode::Busy, "its own disk has room again"};
  }
  SC_TRY(move.files.claim(0, move.extent->disk_bytes()));
  move.files.note_created(0);
  const FileInfo file = move.extent->file;
  move.step = copiers_[{from.id(), to.id()}].start(
      [&from, &to, file, settled = deleter_.when_settled(to.id(), file.id)] {
        settled.wait();
        return copy_file(from, to, file);
      });
  return {};
}

bool Mover::move_some() {
  const auto take = [&](Catalog& catalog) {
    return catalog.evictor().take_moves(kBatchBytesPerVolume * dir_.volumes().size());
  };
  const std::vector<ExtentPtr> extents =
      budget_.surplus().moving_bytes > 0 ? committer_.call(take) : std::vector<ExtentPtr>();
  if (extents.empty()) {
    return false;
  }
  allocator_.measure_space();
  std::deque<Move> moves;
  for (const ExtentPtr& extent : extents) {
    Move& move = moves.emplace_back(extent, allocator_, refs_);
    move.status = begin(move);
  }
  const auto await_step = [&](Move& move) {
    const Volume& from = dir_.volume(move.extent->volume);
    move.status = move.status ? dir_.volume(move.files.volume_of(0)).await(move.step, &from) : move.status;
    return move.status.has_value();
  };
  // With all of the writes under way first, the file system can commit them together.
  for (Move& move : moves) {
    if (await_step(move)) {
      const Volume& to = dir_.volume(move.files.volume_of(0));
      move.step = copiers_[{move.extent->volume, to.id()}].start(
          [&to, id = move.extent->file.id] { return sync_file(to, id); });
    } else if (move.status.error().code == ErrorCode::Damaged) {
      committer_.drop_damaged(move.extent, move.status.error());
    }
  }
  bool has_moved = false;
  for (Move& move : moves) {
    if (await_step(move)) {
      has_moved = true;
    } else {
      log::debug("a file wasn't moved: {}", move.status.error().message);
      last_failure_.exchange(move.status.error());
    }
  }
  const auto finish_all = [&](Catalog& catalog) {
    for (Move& move : moves) {
      finish(catalog, move);
    }
    return Status();
  };
  if (const Status saved = committer_.commit(finish_all, Committer::Sync::Yes); !saved) {
    last_failure_.exchange(saved.error());
  }
  moves.clear();
  {
    const util::MutexLock lock(mutex_);
    ++batches_;
  }
  batch_ended_.notify_all();
  return has_moved;
}

// For the committer's thread.
void Mover::finish(Catalog& catalog, Move& move) {
  Extent& extent = *move.extent;
  if (!move.status || extent.is_gone()) {
    catalog.evictor().end_move(extent, std::nullopt);
    return;
  }
  catalog.evictor().end_move(extent, move.files.volume_of(0));
  catalog.tree().save(extent);
  move.files.keep({&move.extent, 1});
}

uint64_t Mover::batches() {
  const util::MutexLock lock(mutex_);
  return batches_;
}

bool Mover::await_batch(uint64_t batches_before) {
  const Clock::time_point deadline = Clock::now() + kMaxWait;
  const util::MutexLock lock(mutex_);
  while (batches_ == batches_before && batch_ended_.wait_until(mutex_, deadline)) {
  }
  return batches_ > batches_before;
}

Status Mover::persist(std::span<const ExtentPtr> extents) {
  if (!dir_.has_memory()) {
    return {};
  }
  int attempts = 0;
  // Gives whether any is still in memory.
  const auto demand = [&](Catalog& catalog) -> Result<bool> {
    std::vector<Extent*> in_memory;
    uint64_t unpinned_bytes = 0;
    std::set<const Extent*> seen;
    for (const ExtentPtr& wanted : extents) {
      Extent* extent = map_.follow_merge(wanted).get();
      for (; extent != nullptr && !extent->is_gone() && seen.insert(extent).second;
           extent = extent->tree.parent) {
        unpinned_bytes += extent->tree.pins > 0 ? 0 : extent->disk_bytes();
        if (extent->is_in_memory()) {
          in_memory.push_back(extent);
        }
      }
    }
    if (std::ranges::all_of(in_memory, [](const Extent* extent) { return extent->tree.is_moving; })) {
      return !in_memory.empty();
    }
    if (++attempts > kMaxAttempts) {
      return last_failure_.get();
    }
    SC_TRY(budget_.check_fits_disks(unpinned_bytes + catalog.pins().pinned_bytes()));
    for (Extent* extent : in_memory) {
      if (!catalog.evictor().demand_disk(*extent)) {
        return Error{ErrorCode::NoSpace,
                     "it is only in memory, since disk_write_budget is a whole day behind"};
      }
    }
    return true;
  };
  while (true) {
    const uint64_t before = batches();
    SC_ASSIGN(const bool is_waiting, committer_.call(demand));
    if (!is_waiting) {
      return committer_.sync_index();  // the batch that moved it may have failed to
    }
    if (!await_batch(before)) {
      return util::fail(ErrorCode::Busy, "it is only in memory, since no disk took it within {} s",
                        kMaxWait.count());
    }
  }
}

void Mover::save_memory(const std::function<bool()>& may_go_on) {
  std::vector<std::pair<float, ExtentPtr>> by_worth;
  for (size_t shard = 0; shard < ExtentMap::kShards && may_go_on(); ++shard) {
    std::vector<ExtentPtr> extents = map_.extents_in(shard);
    std::erase_if(extents, std::not_fn(&Extent::is_in_memory));
    if (!extents.empty()) {
      committer_.call([&](Catalog& catalog) {
        for (const ExtentPtr& extent : extents) {
          by_worth.emplace_back(catalog.evictor().worth_of(*extent), extent);
        }
      });
    }
  }
  std::ranges::sort(by_worth, {}, [](const auto& each) { return each.first; });
  // A little at a time, so that the most valuable are there when time runs out.
  std::vector<ExtentPtr> moving;
  const auto offer_some = [&](Catalog& catalog) {
    std::erase_if(moving, [](const ExtentPtr& extent) { return !extent->tree.is_moving; });
    const uint64_t most_bytes = 2 * kBatchBytesPerVolume * dir_.volumes().size();
    for (size_t count = 0; count < kNodesPerStep && !by_worth.empty(); ++count, by_worth.pop_back()) {
      Extent& extent = *by_worth.back().second;
      if (!moving.empty() && budget_.surplus().moving_bytes > most_bytes) {
        break;
      }
      if (!extent.refs.is_removed() && extent.is_in_memory() &&
          (extent.tree.is_moving || catalog.evictor().offer_to_disk(extent))) {
        moving.emplace_back(&extent);
      }
    }
  };
  while (may_go_on() && !(by_worth.empty() && moving.empty())) {
    const uint64_t before = batches();
    committer_.call(offer_some);
    if (!moving.empty() && !await_batch(before)) {
      return;
    }
  }
}

}  // namespace statecache::store
