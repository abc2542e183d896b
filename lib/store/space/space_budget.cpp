#include "store/space/space_budget.h"

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// A burst of puts finds this part of the capacity free, and so needn't wait for files to be deleted.
constexpr uint64_t kHeadroomDivisor = 128;
constexpr uint64_t kMaxHeadroomBytes = 1 << 30;

constexpr uint64_t minus(uint64_t a, uint64_t b) {
  return a - std::min(a, b);
}

int64_t as_change(uint64_t bytes) {
  return static_cast<int64_t>(bytes);
}

}  // namespace

void SpaceBudget::configure(std::shared_ptr<const Settings> settings) {
  const util::MutexLock lock(mutex_);
  settings_ = std::move(settings);
}

void SpaceBudget::set_disk_space(const DiskSpace& disk) {
  const util::MutexLock lock(mutex_);
  disk_ = disk;
  bytes_at_measurement_ = bytes_on_disk();
}

// A compaction writes its tables before it deletes those that they replace, so they count twice.
void SpaceBudget::set_overhead(uint64_t bytes) {
  const uint64_t index_bytes = minus(bytes, DataDir::kShards * util::disk_bytes_of(1));
  const util::MutexLock lock(mutex_);
  overhead_bytes_ = bytes + std::min(index_bytes, settings_->capacity_bytes / 16);
}

void SpaceBudget::add_overhead(uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  overhead_bytes_ += bytes;
}

bool SpaceBudget::should_measure_overhead() const {
  const util::MutexLock lock(mutex_);
  return overhead_bytes_ > settings_->capacity_bytes / 4;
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

void SpaceBudget::add_file(const std::string& namespace_name, uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  uint64_t& largest = namespaces_[namespace_name].largest_file_bytes;
  largest = std::max(largest, bytes);
  adjust(namespace_name, &NamespaceUsage::file_bytes, as_change(bytes));
}

void SpaceBudget::adjust_files(const std::string& namespace_name, int64_t change) {
  const util::MutexLock lock(mutex_);
  adjust(namespace_name, &NamespaceUsage::file_bytes, change);
}

void SpaceBudget::adjust_held(const std::string& namespace_name, int64_t change) {
  const util::MutexLock lock(mutex_);
  adjust(namespace_name, &NamespaceUsage::held_bytes, change);
}

void SpaceBudget::free_file(const std::string& namespace_name, uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  adjust(namespace_name, &NamespaceUsage::file_bytes, -as_change(bytes));
  deleting_bytes_ += bytes;
}

void SpaceBudget::note_deleted(uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  deleting_bytes_ -= bytes;
}

NamespaceUsage SpaceBudget::usage_of(std::string_view name) const {
  const auto found = namespaces_.find(name);
  return found == namespaces_.end() ? NamespaceUsage() : found->second;
}

uint64_t SpaceBudget::min_free_bytes() const {
  return settings_->min_free_bytes.value_or(std::min<uint64_t>(disk_.total_bytes / 20, 1 << 30));
}

uint64_t SpaceBudget::bytes_on_disk() const {
  return total_.file_bytes + total_.claimed_bytes + deleting_bytes_ + overhead_bytes_;
}

// The capacity, or less where the file system would fall below its floor first.
uint64_t SpaceBudget::limit_bytes() const {
  return std::min(settings_->capacity_bytes,
                  minus(bytes_at_measurement_ + disk_.free_bytes, min_free_bytes()));
}

// Only a put evicts for the floor's sake. Whoever else fills the disk would just take what the store gave up.
uint64_t SpaceBudget::evictor_limit_bytes() const {
  return total_.reserved_bytes > 0 && disk_.free_bytes >= min_free_bytes() / 2 ? limit_bytes()
                                                                               : settings_->capacity_bytes;
}

SpaceBudget::Division SpaceBudget::divide(uint64_t limit) const {
  Division division{.space_bytes = minus(limit, overhead_bytes_)};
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
  const Division division = divide(limit_bytes());
  const uint64_t step = settings_->namespaces.empty() ? 1 : settings_->capacity_bytes / 16;
  return {largest_bytes(division, namespace_name), certain_room(division, namespace_name, step)};
}

Status SpaceBudget::check_room(const std::string& namespace_name, uint64_t bytes) const {
  const util::MutexLock lock(mutex_);
  return check_room_locked(namespace_name, bytes);
}

Status SpaceBudget::check_room_locked(const std::string& name, uint64_t bytes) const {
  const bool is_tenant = !settings_->namespaces.empty();
  // Far below the floor someone else is filling the disk.
  if (const uint64_t floor = min_free_bytes(); disk_.free_bytes < floor / 2) {
    return is_tenant ? util::fail(ErrorCode::NoSpace, "the disk has less free than min_free")
                     : util::fail(ErrorCode::NoSpace, "the disk has {} free, and min_free is {}",
                                  util::format_bytes(disk_.free_bytes), util::format_bytes(floor));
  }
  const Division division = divide(limit_bytes());
  if (bytes <= certain_room(division, name, 1)) {
    return {};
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

Status SpaceBudget::reserve(Reservation& reservation, uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  SC_TRY(check_room_locked(reservation.namespace_name, bytes));
  reservation.reserved_bytes += bytes;
  adjust(reservation.namespace_name, &NamespaceUsage::reserved_bytes, as_change(bytes));
  return {};
}

Result<bool> SpaceBudget::claim(Reservation& reservation, uint64_t bytes) {
  const std::string& name = reservation.namespace_name;
  const util::MutexLock lock(mutex_);
  if (const uint64_t more = minus(reservation.claimed_bytes + bytes, reservation.reserved_bytes); more > 0) {
    SC_TRY(check_room_locked(name, more));
    reservation.reserved_bytes += more;
    adjust(name, &NamespaceUsage::reserved_bytes, as_change(more));
  }
  const NamespaceUsage usage = usage_of(name);
  if (bytes_on_disk() + bytes > evictor_limit_bytes() ||
      usage.file_bytes + usage.claimed_bytes + bytes > quota_of(name)) {
    return false;
  }
  reservation.claimed_bytes += bytes;
  adjust(name, &NamespaceUsage::claimed_bytes, as_change(bytes));
  return true;
}

void SpaceBudget::settle(Reservation& reservation, uint64_t bytes) {
  const util::MutexLock lock(mutex_);
  const uint64_t left = minus(reservation.claimed_bytes, bytes);
  adjust(reservation.namespace_name, &NamespaceUsage::claimed_bytes,
         -as_change(std::exchange(reservation.claimed_bytes, left) - left));
  adjust(reservation.namespace_name, &NamespaceUsage::reserved_bytes,
         -as_change(std::exchange(reservation.reserved_bytes, left) - left));
}

uint64_t SpaceBudget::cancel(Reservation& reservation) {
  const util::MutexLock lock(mutex_);
  const uint64_t on_disk = std::exchange(reservation.claimed_bytes, 0);
  adjust(reservation.namespace_name, &NamespaceUsage::claimed_bytes, -as_change(on_disk));
  adjust(reservation.namespace_name, &NamespaceUsage::reserved_bytes,
         -as_change(std::exchange(reservation.reserved_bytes, 0)));
  deleting_bytes_ += on_disk;
  return on_disk;
}

Surplus SpaceBudget::surplus() const {
  const util::MutexLock lock(mutex_);
  const uint64_t limit = evictor_limit_bytes();
  const Division division = divide(limit);
  const uint64_t headroom = std::min(limit / kHeadroomDivisor, kMaxHeadroomBytes);
  Surplus surplus{
      .is_common_overfull = common_taken(division, &NamespaceUsage::used_bytes) > division.common_bytes(),
      .is_over_capacity = total_.file_bytes + overhead_bytes_ > settings_->capacity_bytes,
      .headroom_lacking = minus(total_.used_bytes() + headroom, division.space_bytes)};
  for (const auto& [name, quota] : settings_->namespaces) {
    if (quota.quota_bytes && usage_of(name).used_bytes() > *quota.quota_bytes) {
      surplus.over_quota.push_back(name);
    }
  }
  return surplus;
}

bool SpaceBudget::may_lose(const std::string& namespace_name, uint64_t bytes) const {
  const util::MutexLock lock(mutex_);
  const uint64_t share = share_of(divide(evictor_limit_bytes()), namespace_name);
  const NamespaceUsage usage = usage_of(namespace_name);
  // One that is writing may dip below its share, or else its last file above that would block its own puts.
  return usage.reserved_bytes > 0 ? usage.used_bytes() > share : minus(usage.used_bytes(), bytes) >= share;
}

void SpaceBudget::report(Stats& stats) const {
  const util::MutexLock lock(mutex_);
  stats.capacity_bytes = settings_->capacity_bytes;
  stats.used_bytes = total_.used_bytes() + overhead_bytes_;
  stats.held_bytes = total_.held_bytes;
  stats.free_bytes = disk_.free_bytes;
  stats.min_free_bytes = min_free_bytes();
  for (const auto& [name, quota] : settings_->namespaces) {
    const NamespaceUsage usage = usage_of(name);
    stats.namespaces.push_back(
        {name, usage.used_bytes(), usage.held_bytes, quota.quota_bytes, quota.reserved_bytes});
  }
}

}  // namespace statecache::store
