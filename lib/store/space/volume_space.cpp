#include "store/space/volume_space.h"

#include <algorithm>

#include "util/fail.h"
#include "util/text.h"

namespace statecache::store {
namespace {

// The directories and small files of a disk without the index.
constexpr uint64_t kOtherDiskOverheadBytes = (Volume::kShards + 16) * util::disk_bytes_of(1);

}  // namespace

VolumeSpace::VolumeSpace(std::span<const VolumeId> ids) : home_(ids.front()) {
  for (const VolumeId id : ids) {
    volumes_.emplace_back().id = id;
  }
}

VolumeSpace::Usage& VolumeSpace::at(VolumeId id) {
  return *std::ranges::find(volumes_, id, &Usage::id);
}

const VolumeSpace::Usage& VolumeSpace::at(VolumeId id) const {
  return *std::ranges::find(volumes_, id, &Usage::id);
}

bool VolumeSpace::has(VolumeId id) const {
  return std::ranges::find(volumes_, id, &Usage::id) != volumes_.end();
}

void VolumeSpace::configure(const Settings& settings) {
  min_free_bytes_ = settings.min_free_bytes;
  const size_t disks = volumes_.size() - (has_memory() ? 1 : 0);
  for (size_t place = 0; place < volumes_.size(); ++place) {
    volumes_[place].capacity_bytes = place == disks                       ? settings.memory_bytes
                                     : place < settings.disk_bytes.size() ? settings.disk_bytes[place]
                                                                          : settings.capacity_bytes / disks;
  }
}

void VolumeSpace::set_readings(std::span<const VolumeReading> readings) {
  for (size_t place = 0; place < volumes_.size(); ++place) {
    static_cast<VolumeReading&>(volumes_[place]) = readings[place];
    volumes_[place].bytes_at_reading = bytes_on(volumes_[place]);
  }
}

void VolumeSpace::set_overhead(VolumeId home, uint64_t bytes) {
  home_ = home;
  for (Usage& volume : volumes_) {
    volume.overhead_bytes = volume.id == home ? bytes : is_memory(volume.id) ? 0 : kOtherDiskOverheadBytes;
  }
}

void VolumeSpace::free_file(VolumeId id, uint64_t bytes) {
  at(id).file_bytes -= bytes;
  at(id).deleting_bytes += bytes;
}

void VolumeSpace::begin_move(VolumeId from, uint64_t bytes) {
  at(from).moving_bytes += bytes;
  expected_in(Tier::Disk) += bytes;
}

// min_free is about disks, and may be more than a whole tmpfs.
uint64_t VolumeSpace::min_free_bytes(const Usage& volume) const {
  const uint64_t automatic = std::min<uint64_t>(volume.space.total_bytes / 20, 1 << 30);
  return is_memory(volume.id) ? automatic : min_free_bytes_.value_or(automatic);
}

// Far below the floor someone else is filling the file system, and would just take what the store gave up.
bool VolumeSpace::is_squeezed(const Usage& volume) const {
  return volume.space.free_bytes < min_free_bytes(volume) / 2;
}

uint64_t VolumeSpace::bytes_on(const Usage& volume) const {
  return volume.file_bytes + unloaded_bytes_ + volume.claimed_bytes + volume.deleting_bytes +
         volume.overhead_bytes;
}

uint64_t VolumeSpace::taken_bytes(const Usage& volume) const {
  return volume.file_bytes + volume.promised_bytes + volume.claimed_bytes;
}

uint64_t VolumeSpace::space_of(const Usage& volume, Limit limit) const {
  const uint64_t by_capacity = minus(volume.capacity_bytes, volume.overhead_bytes);
  // One of several that takes no files keeps what it has, and costs the others nothing.
  if (has_several() && !is_open(volume)) {
    return volume.is_draining && is_open(Tier::Disk)
               ? 0
               : std::min(taken_bytes(volume), is_memory(volume.id) ? by_capacity : UINT64_MAX);
  }
  if (limit == Limit::Capacity || is_squeezed(volume)) {
    return by_capacity;
  }
  const uint64_t floor = min_free_bytes(volume);
  const uint64_t may_grow = minus(volume.space.free_bytes, floor) / volume.sharers;
  const uint64_t must_shrink = minus(floor, volume.space.free_bytes) / volume.sharers;
  return std::min(by_capacity,
                  minus(volume.bytes_at_reading + may_grow, must_shrink + volume.overhead_bytes));
}

uint64_t VolumeSpace::space_bytes(Limit limit) const {
  return space_bytes(Tier::Disk, limit) + space_bytes(Tier::Memory, limit);
}

uint64_t VolumeSpace::space_bytes(Tier tier, Limit limit) const {
  uint64_t bytes = 0;
  for (const Usage& volume : volumes_) {
    bytes += volume.tier() == tier ? space_of(volume, limit) : 0;
  }
  return bytes;
}

uint64_t VolumeSpace::demand_bytes(Tier tier) const {
  uint64_t bytes = expected_bytes_[static_cast<size_t>(tier)] + (tier == Tier::Disk ? unloaded_bytes_ : 0);
  for (const Usage& volume : volumes_) {
    bytes += volume.tier() == tier ? minus(taken_bytes(volume), volume.moving_bytes) : 0;
  }
  return bytes;
}

uint64_t VolumeSpace::moving_bytes() const {
  uint64_t bytes = 0;
  for (const Usage& volume : volumes_) {
    bytes += volume.moving_bytes;
  }
  return bytes;
}

bool VolumeSpace::is_open(Tier tier) const {
  return std::ranges::any_of(volumes_,
                             [&](const Usage& volume) { return volume.tier() == tier && is_open(volume); });
}

Status VolumeSpace::check_open(bool may_tell_figures) const {
  if (is_open(Tier::Disk) || is_open(Tier::Memory)) {
    return {};
  }
  if (has_several()) {
    return util::fail(ErrorCode::NoSpace, "each disk has failed, or has less free than min_free");
  }
  const Usage& disk = volumes_.front();
  return may_tell_figures
             ? util::fail(ErrorCode::NoSpace, "the disk has {} free, and min_free is {}",
                          util::format_bytes(disk.space.free_bytes), util::format_bytes(min_free_bytes(disk)))
             : util::fail(ErrorCode::NoSpace, "the disk has less free than min_free");
}

bool VolumeSpace::has_room(const Usage& volume, uint64_t bytes) const {
  return is_open(volume) && taken_bytes(volume) + unloaded_bytes_ + bytes <= space_of(volume, Limit::Floor);
}

bool VolumeSpace::is_waiting_for_a_disk() const {
  return !waiting_bytes_.empty() && is_open(Tier::Disk) &&
         std::ranges::none_of(volumes_, [&](const Usage& volume) {
           return volume.tier() == Tier::Disk && has_room(volume, *waiting_bytes_.rbegin());
         });
}

uint64_t VolumeSpace::excess_bytes(VolumeId id) const {
  const Usage& disk = at(id);
  const auto is_other_disk = [&](const Usage& other) {
    return other.id != id && other.tier() == Tier::Disk && is_open(other);
  };
  if (is_memory(id) || std::ranges::none_of(volumes_, is_other_disk)) {
    return 0;
  }
  return minus(minus(disk.file_bytes, disk.moving_bytes),
               disk.is_draining ? 0 : minus(disk.capacity_bytes, disk.overhead_bytes));
}

void VolumeSpace::expect(WriterSpace& writer, uint64_t bytes) {
  writer.expected_bytes += bytes;
  expected_in(writer.tier) += bytes;
}

void VolumeSpace::redirect_to_disk(WriterSpace& writer) {
  expected_in(std::exchange(writer.tier, Tier::Disk)) -= writer.expected_bytes;
  expected_in(Tier::Disk) += writer.expected_bytes;
}

void VolumeSpace::set_waiting(WriterSpace& writer, uint64_t bytes) {
  if (writer.waiting_bytes > 0) {
    waiting_bytes_.erase(waiting_bytes_.find(writer.waiting_bytes));
  }
  writer.waiting_bytes = bytes;
  if (bytes > 0) {
    waiting_bytes_.insert(bytes);
  }
}

// The disks with room take turns, each in proportion to its capacity.
Result<std::optional<VolumeId>> VolumeSpace::place(WriterSpace& writer, uint64_t bytes) {
  Usage* chosen = has_several() ? nullptr : &volumes_.front();
  bool could_fit = writer.tier == Tier::Memory;
  for (Usage& volume : std::span(volumes_).first(has_several() ? volumes_.size() : 0)) {
    if (volume.tier() == writer.tier && is_open(volume)) {
      could_fit |= bytes <= space_of(volume, Limit::Floor);
      chosen =
          has_room(volume, bytes) && (chosen == nullptr || volume.turn < chosen->turn) ? &volume : chosen;
    }
  }
  set_waiting(writer, chosen == nullptr && could_fit && writer.tier == Tier::Disk ? bytes : 0);
  if (chosen == nullptr) {
    return could_fit
               ? Result<std::optional<VolumeId>>(std::nullopt)
               : util::fail(ErrorCode::NoSpace, "no disk can take a file of {}", util::format_bytes(bytes));
  }
  // One that had no room doesn't make up for the turns that it missed.
  for (Usage& volume : volumes_) {
    volume.turn = volume.tier() == writer.tier ? std::max(volume.turn, chosen->turn) : volume.turn;
  }
  chosen->turn += static_cast<double>(bytes) / static_cast<double>(chosen->capacity_bytes);
  const uint64_t expected = std::min(bytes, writer.expected_bytes);
  writer.expected_bytes -= expected;
  expected_in(writer.tier) -= expected;
  writer.volumes[chosen->id].promised_bytes += bytes;
  chosen->promised_bytes += bytes;
  return std::optional(chosen->id);
}

bool VolumeSpace::claim(WriterSpace& writer, VolumeId id, uint64_t bytes) {
  Usage& volume = at(id);
  // Among several, a file that outgrows its promise may pass the limit, since evicting needn't free this one.
  if (bytes_on(volume) - volume.overhead_bytes + bytes > space_of(volume, Limit::Floor) &&
      (!has_several() || (volume.deleting_bytes > 0 && is_open(volume)))) {
    return false;
  }
  WriterSpace::OnVolume& own = writer.volumes[id];
  const uint64_t promised = std::min(bytes, own.promised_bytes);
  own = {own.promised_bytes - promised, own.claimed_bytes + bytes};
  volume.promised_bytes -= promised;
  volume.claimed_bytes += bytes;
  return true;
}

void VolumeSpace::settle(WriterSpace& writer, VolumeId id, uint64_t bytes) {
  const uint64_t settled = std::min(bytes, writer.volumes[id].claimed_bytes);
  writer.volumes[id].claimed_bytes -= settled;
  at(id).claimed_bytes -= settled;
}

void VolumeSpace::release_unclaimed(WriterSpace& writer) {
  set_waiting(writer, 0);
  expected_in(writer.tier) -= std::exchange(writer.expected_bytes, 0);
  for (auto& [id, own] : writer.volumes) {
    at(id).promised_bytes -= std::exchange(own.promised_bytes, 0);
  }
}

void VolumeSpace::cancel(WriterSpace& writer) {
  release_unclaimed(writer);
  for (const auto& [id, own] : writer.volumes) {
    at(id).claimed_bytes -= own.claimed_bytes;
    at(id).deleting_bytes += own.claimed_bytes;
  }
}

void VolumeSpace::report(Stats& stats) const {
  stats.volumes.resize(volumes_.size());
  for (size_t place = 0; place < volumes_.size(); ++place) {
    const Usage& volume = volumes_[place];
    VolumeStats& told = stats.volumes[place];
    told.file_bytes = volume.file_bytes + (has_several() ? 0 : unloaded_bytes_);
    told.used_bytes = told.file_bytes + volume.promised_bytes + volume.claimed_bytes + volume.overhead_bytes;
    told.capacity_bytes = volume.capacity_bytes;
    told.free_bytes = volume.space.total_bytes == kUnmeasuredDisk.total_bytes ? 0 : volume.space.free_bytes;
    told.state = is_squeezed(volume) ? "full" : "";
    stats.capacity_bytes += volume.capacity_bytes;
    stats.used_bytes += volume.overhead_bytes;
    if (is_memory(volume.id)) {
      stats.memory_only_bytes = volume.file_bytes;
    } else if (volume.space.total_bytes != kUnmeasuredDisk.total_bytes) {
      stats.free_bytes += volume.space.free_bytes / volume.sharers;
      stats.min_free_bytes += min_free_bytes(volume) / volume.sharers;
    }
  }
}

}  // namespace statecache::store
