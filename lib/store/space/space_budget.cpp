#include "store/space/space_budget.h"

#include "util/clock.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// A burst of puts finds this part of the capacity free, and so needn't wait for files to be deleted.
constexpr uint64_t kHeadroomDivisor = 128;
constexpr uint64_t kMaxHeadroomBytes = 1 << 30;

using Limit = VolumeSpace::Limit;

uint64_t headroom_of(uint64_t disk_space) {
  return std::min(disk_space / kHeadroomDivisor, kMaxHeadroomBytes);
}

double now_seconds() {
  return static_cast<double>(util::now_us()) / 1e6;
}

int64_t as_change(uint64_t bytes) {
  return static_cast<int64_t>(bytes);
}

}  // namespace

SpaceBudget::SpaceBudget(std::shared_ptr<const Settings> settings, std::span<const VolumeId> volumes)
    : volumes_(volumes) {
  configure(std::move(settings));
}

void SpaceBudget::configure(std::shared_ptr<const Settings> settings) {
  const util::MutexLock lock(mutex_);
  settings_ = std::move(settings);
  volumes_.configure(*settings_);
  writes_.set_daily_limit(settings_->daily_write_bytes, now_seconds());
}

bool SpaceBudget::has_volume(VolumeId volume) const {
  const util::MutexLock lock(mutex_);
  return volumes_.has(volume);
}

void SpaceBudget::set_readings(std::span<const VolumeReading> readings) {
  const util::MutexLock lock(mutex_);
  volumes_.set_readings(readings);
}

// A compaction writes its tables before it deletes those that they replace, so they count twice.
void SpaceBudget::set_overhead(VolumeId home, uint64_t bytes) {
  const uint64_t index_bytes = minus(bytes, Volume::kShards * util::disk_bytes_of(1));
  const util::MutexLock lock(mutex_);
  volumes_.set_overhead(home, bytes + std::min(index_bytes, settings_->capacity_bytes / 16));
}

void SpaceBudget::add_overhead(uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  volumes_.add_overhead(bytes);
}

bool SpaceBudget::should_measure_overhead() const {
  const util::MutexLock lock(mutex_);
  return volumes_.overhead_bytes() > settings_->capacity_bytes / 4;
}

void SpaceBudget::adjust(const std::string& name, Field field, int64_t change) {
  const auto found = namespaces_.try_emplace(name).first;
  NamespaceUsage& usage = found->second;
  usage.*field += change;
  total_.*field += change;
  if (usage.used_bytes() == 0 && usage.held_bytes == 0 && usage.claimed_bytes == 0) {
    namespaces_.erase(found);
  }
}

void SpaceBudget::add_file(const std::string& namespace_name, VolumeId volume, uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  volumes_.add_file(volume, bytes);
  uint64_t& largest = namespaces_[namespace_name].largest_file_bytes;
  largest = std::max(largest, bytes);
  adjust(namespace_name, &NamespaceUsage::file_bytes, as_change(bytes));
}

void SpaceBudget::adjust_unloaded(const std::string& namespace_name, int64_t change) {
  const util::MutexLock lock(mutex_);
  volumes_.adjust_unloaded(change);
  adjust(namespace_name, &NamespaceUsage::file_bytes, change);
}

void SpaceBudget::adjust_held(const std::string& namespace_name, int64_t change) {
  const util::MutexLock lock(mutex_);
  adjust(namespace_name, &NamespaceUsage::held_bytes, change);
}

void SpaceBudget::free_file(const std::string& namespace_name, VolumeId volume, uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  adjust(namespace_name, &NamespaceUsage::file_bytes, -as_change(bytes));
  volumes_.free_file(volume, bytes);
}

void SpaceBudget::note_deleted(VolumeId volume, uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  volumes_.note_deleted(volume, bytes);
}

void SpaceBudget::begin_move(VolumeId from, uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  volumes_.begin_move(from, bytes);
  if (is_memory(from)) {
    writes_.spend(bytes, now_seconds());
  }
}

void SpaceBudget::end_move(VolumeId from, std::optional<VolumeId> target, uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  volumes_.end_move(from, bytes);
  if (target) {
    volumes_.free_file(from, bytes);
    volumes_.add_file(*target, bytes);
    written_bytes_ += bytes;
  } else if (is_memory(from)) {
    writes_.refund(bytes);
  }
}

// The evictor keeps its headroom free, which is no sign of room.
std::optional<bool> SpaceBudget::disks_have_room(uint64_t bytes) const {
  const util::MutexLock lock(mutex_);
  const uint64_t space = volumes_.space_bytes(Tier::Disk, Limit::Floor);
  if (!volumes_.is_open(Tier::Disk) || bytes > space) {
    return std::nullopt;
  }
  return volumes_.demand_bytes(Tier::Disk) + bytes + headroom_of(space) <= space;
}

Status SpaceBudget::check_fits_disks(uint64_t bytes) const {
  const util::MutexLock lock(mutex_);
  if (bytes > volumes_.space_bytes(Tier::Disk, Limit::Floor)) {
    return Error{ErrorCode::NoSpace, "it needs more than the disks can hold beside their pins"};
  }
  return {};
}

uint64_t SpaceBudget::excess_bytes(VolumeId disk) const {
  const util::MutexLock lock(mutex_);
  return volumes_.excess_bytes(disk);
}

bool SpaceBudget::limits_writes() const {
  const util::MutexLock lock(mutex_);
  return writes_.is_limited();
}

bool SpaceBudget::may_write(uint64_t bytes, std::optional<float> chance) {
  const util::MutexLock lock(mutex_);
  return chance ? writes_.consider(bytes, *chance, now_seconds()) : writes_.can_borrow(bytes, now_seconds());
}

WriteBalance SpaceBudget::write_balance() {
  const util::MutexLock lock(mutex_);
  return {static_cast<int64_t>(writes_.balance(now_seconds())), util::now_us()};
}

void SpaceBudget::restore(const WriteBalance& balance) {
  const util::MutexLock lock(mutex_);
  if (balance.time_us != 0) {
    writes_.restore_balance(static_cast<double>(balance.bytes), static_cast<double>(balance.time_us) / 1e6);
  }
}

NamespaceUsage SpaceBudget::usage_of(std::string_view name) const {
  const auto found = namespaces_.find(name);
  return found == namespaces_.end() ? NamespaceUsage() : found->second;
}

// Only a writer evicts for the floor's sake. Whoever else fills the disk would just take what the store gave
// up.
Limit SpaceBudget::evictor_limit() const {
  return total_.reserved_bytes > 0 || volumes_.moving_bytes() > 0 ? Limit::Floor : Limit::Capacity;
}

SpaceBudget::Division SpaceBudget::divide(Limit limit) const {
  Division division{.space_bytes = volumes_.space_bytes(limit)};
  for (const auto& [name, quota] : settings_->namespaces) {
    division.all_shares_bytes += quota.reserved_bytes;
  }
  return division;
}

uint64_t SpaceBudget::quota_of(std::string_view name) const {
  const auto found = settings_->namespaces.find(name);
  return found == settings_->namespaces.end() ? UINT64_MAX : found->second.quota_bytes.value_or(UINT64_MAX);
}

uint64_t SpaceBudget::share_of(const Division& division, std::string_view name) const {
  const auto found = settings_->namespaces.find(name);
  const uint64_t bytes = found == settings_->namespaces.end() ? 0 : found->second.reserved_bytes;
  if (division.all_shares_bytes <= division.space_bytes) {
    return bytes;
  }
  return static_cast<uint64_t>(static_cast<__uint128_t>(bytes) * division.space_bytes /
                               division.all_shares_bytes);
}

// Namespaces that have left the settings count too, without a visit to each.
uint64_t SpaceBudget::common_taken(const Division& division, Measure measure) const {
  uint64_t bytes = (total_.*measure)();
  for (const auto& [name, quota] : settings_->namespaces) {
    if (quota.reserved_bytes > 0) {
      bytes -= std::min((usage_of(name).*measure)(), share_of(division, name));
    }
  }
  return bytes;
}

uint64_t SpaceBudget::largest_bytes(const Division& division, std::string_view name) const {
  return std::min(quota_of(name), share_of(division, name) + division.common_bytes());
}

// What the namespace can add for certain by evicting. Its part of the common space is rounded down to `step`.
uint64_t SpaceBudget::certain_room(const Division& division, std::string_view name, uint64_t step) const {
  const uint64_t kept = usage_of(name).kept_bytes();
  uint64_t all_kept = total_.kept_bytes();
  uint64_t common_kept = common_taken(division, &NamespaceUsage::kept_bytes);
  // Files go whole and never take their owner below its share, so up to one file above that may have to stay.
  for (const auto& [other, quota] : settings_->namespaces) {
    if (quota.reserved_bytes > 0 && other != name) {
      const NamespaceUsage usage = usage_of(other);
      const uint64_t share = share_of(division, other);
      const uint64_t staying = std::min(usage.used_bytes(), share + usage.largest_file_bytes);
      all_kept += minus(staying, usage.kept_bytes());
      common_kept += minus(staying, std::max(share, usage.kept_bytes()));
    }
  }
  const uint64_t common = minus(division.common_bytes(), common_kept);
  return std::min({minus(quota_of(name), kept),
                   minus(share_of(division, name), kept) + common - common % step,
                   minus(division.space_bytes, all_kept)});
}

Room SpaceBudget::room_of(const std::string& namespace_name) const {
  const util::MutexLock lock(mutex_);
  const Division division = divide(Limit::Floor);
  const uint64_t step = settings_->namespaces.empty() ? 1 : settings_->capacity_bytes / 16;
  return {largest_bytes(division, namespace_name), certain_room(division, namespace_name, step),
          division.is_all_reserved()};
}

Status SpaceBudget::check_room(const std::string& namespace_name, uint64_t bytes) const {
  const util::MutexLock lock(mutex_);
  return check_room_locked(namespace_name, bytes);
}

Status SpaceBudget::check_room_locked(const std::string& name, uint64_t bytes) const {
  const bool is_tenant = !settings_->namespaces.empty();
  SC_TRY(volumes_.check_open(!is_tenant));
  const Division division = divide(Limit::Floor);
  if (bytes <= certain_room(division, name, 1)) {
    return {};
  }
  if (division.is_all_reserved() && bytes > share_of(division, name)) {
    return util::fail(ErrorCode::NoSpace, "it needs {}, more than the namespace has room for, since {}",
                      util::format_bytes(bytes), kAllSpaceIsReserved);
  }
  if (is_tenant) {
    return util::fail(
        ErrorCode::NoSpace,
        "it needs {}, more than the namespace has room for; its leases, pins and puts in flight hold {}",
        util::format_bytes(bytes), util::format_bytes(usage_of(name).kept_bytes()));
  }
  return util::fail(ErrorCode::NoSpace,
                    "it needs {}, but leases, pins and puts in flight hold {} of the store's {}",
                    util::format_bytes(bytes), util::format_bytes(total_.kept_bytes()),
                    util::format_bytes(largest_bytes(division, name)));
}

Tier SpaceBudget::tier_for(uint64_t bytes) const {
  const util::MutexLock lock(mutex_);
  const bool fits =
      volumes_.is_open(Tier::Memory) && bytes <= volumes_.space_bytes(Tier::Memory, Limit::Floor);
  return fits ? Tier::Memory : Tier::Disk;
}

Status SpaceBudget::reserve(Reservation& reservation, Tier tier, uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  SC_TRY(check_room_locked(reservation.namespace_name, bytes));
  reservation.reserved_bytes += bytes;
  adjust(reservation.namespace_name, &NamespaceUsage::reserved_bytes, as_change(bytes));
  reservation.space.tier = tier;
  volumes_.expect(reservation.space, bytes);
  return {};
}

void SpaceBudget::reserve_move(Reservation& reservation, uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  reservation.space.expected_bytes = bytes;
}

Result<std::optional<VolumeId>> SpaceBudget::place(Reservation& reservation, uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  return volumes_.place(reservation.space, bytes);
}

std::optional<uint64_t> SpaceBudget::expected_in_memory(const Reservation& reservation) const {
  const util::MutexLock lock(mutex_);
  return reservation.space.tier == Tier::Memory ? std::optional(reservation.space.expected_bytes)
                                                : std::nullopt;
}

void SpaceBudget::redirect_to_disk(Reservation& reservation) {
  const util::MutexLock lock(mutex_);
  volumes_.redirect_to_disk(reservation.space);
}

Result<bool> SpaceBudget::claim(Reservation& reservation, VolumeId volume, uint64_t bytes) {
  const std::string& name = reservation.namespace_name;
  const util::MutexLock lock(mutex_);
  if (reservation.is_move) {
    return volumes_.claim(reservation.space, volume, bytes);
  }
  if (const uint64_t more = minus(reservation.claimed_bytes + bytes, reservation.reserved_bytes); more > 0) {
    SC_TRY(check_room_locked(name, more));
    reservation.reserved_bytes += more;
    adjust(name, &NamespaceUsage::reserved_bytes, as_change(more));
  }
  const NamespaceUsage usage = usage_of(name);
  if (usage.file_bytes + usage.claimed_bytes + bytes > quota_of(name) ||
      !volumes_.claim(reservation.space, volume, bytes)) {
    return false;
  }
  reservation.claimed_bytes += bytes;
  adjust(name, &NamespaceUsage::claimed_bytes, as_change(bytes));
  if (!is_memory(volume)) {
    written_bytes_ += bytes;
    writes_.spend(bytes, now_seconds());
  }
  return true;
}

void SpaceBudget::settle(Reservation& reservation, std::span<const ExtentPtr> extents) {
  const util::MutexLock lock(mutex_);
  uint64_t left = reservation.claimed_bytes;
  for (const ExtentPtr& extent : extents) {
    volumes_.settle(reservation.space, extent->volume, extent->disk_bytes());
    left = minus(left, extent->disk_bytes());
  }
  volumes_.release_unclaimed(reservation.space);
  adjust(reservation.namespace_name, &NamespaceUsage::claimed_bytes,
         -as_change(std::exchange(reservation.claimed_bytes, left) - left));
  adjust(reservation.namespace_name, &NamespaceUsage::reserved_bytes,
         -as_change(std::exchange(reservation.reserved_bytes, left) - left));
}

void SpaceBudget::cancel(Reservation& reservation) {
  const util::MutexLock lock(mutex_);
  volumes_.cancel(reservation.space);
  adjust(reservation.namespace_name, &NamespaceUsage::claimed_bytes,
         -as_change(std::exchange(reservation.claimed_bytes, 0)));
  adjust(reservation.namespace_name, &NamespaceUsage::reserved_bytes,
         -as_change(std::exchange(reservation.reserved_bytes, 0)));
}

Surplus SpaceBudget::surplus() const {
  const util::MutexLock lock(mutex_);
  const Division division = divide(evictor_limit());
  const uint64_t disk_space = volumes_.space_bytes(Tier::Disk, evictor_limit());
  const uint64_t memory_space = volumes_.space_bytes(Tier::Memory, evictor_limit());
  const uint64_t disk_demand = volumes_.demand_bytes(Tier::Disk);
  const uint64_t memory_headroom =
      volumes_.is_open(Tier::Memory) ? memory_space / eviction::kMemoryHeadroomDivisor : 0;
  // With no disk to write to, evicting from the disks would gain nothing.
  const bool has_disk = !volumes_.has_several() || volumes_.is_open(Tier::Disk);
  Surplus surplus{
      .is_common_overfull = common_taken(division, &NamespaceUsage::used_bytes) > division.common_bytes(),
      .is_over_capacity = total_.file_bytes > volumes_.space_bytes(Limit::Capacity),
      .is_disk_overfull =
          (volumes_.has_memory() && has_disk && disk_demand > disk_space) || volumes_.is_waiting_for_a_disk(),
      .is_memory_short = volumes_.demand_bytes(Tier::Memory) + memory_headroom > memory_space,
      .moving_bytes = volumes_.moving_bytes(),
      .headroom_lacking = has_disk ? minus(disk_demand + headroom_of(disk_space), disk_space) : 0};
  for (const auto& [name, quota] : settings_->namespaces) {
    if (quota.quota_bytes && usage_of(name).used_bytes() > *quota.quota_bytes) {
      surplus.over_quota.push_back(name);
    }
  }
  return surplus;
}

bool SpaceBudget::may_lose(const std::string& namespace_name, uint64_t bytes) const {
  const util::MutexLock lock(mutex_);
  const uint64_t share = share_of(divide(evictor_limit()), namespace_name);
  const NamespaceUsage usage = usage_of(namespace_name);
  // One that is writing may dip below its share, or else its last file above that would block its own puts.
  return usage.reserved_bytes > 0 ? usage.used_bytes() > share : minus(usage.used_bytes(), bytes) >= share;
}

void SpaceBudget::report(Stats& stats) const {
  const util::MutexLock lock(mutex_);
  stats.used_bytes = total_.used_bytes();
  stats.held_bytes = total_.held_bytes;
  stats.disk_written_bytes = written_bytes_;
  volumes_.report(stats);
  for (const auto& [name, quota] : settings_->namespaces) {
    const NamespaceUsage usage = usage_of(name);
    stats.namespaces.push_back(
        {name, usage.used_bytes(), usage.held_bytes, quota.quota_bytes, quota.reserved_bytes});
  }
}

}  // namespace statecache::store
