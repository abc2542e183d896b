#include "store/tenancy.h"

namespace statecache::store {

Tenancy::Tenancy(Core& core, uint64_t space_bytes) : core_(core), space_bytes_(space_bytes) {
  for (const auto& [name, quota] : core.settings.namespaces) {
    all_reserved_bytes_ += quota.reserved_bytes;
  }
  common_bytes_ = minus(space_bytes, all_reserved_bytes_);
}

uint64_t Tenancy::quota_of(std::string_view name) const {
  const auto found = core_.settings.namespaces.find(name);
  return found == core_.settings.namespaces.end() ? UINT64_MAX
                                                  : found->second.quota_bytes.value_or(UINT64_MAX);
}

uint64_t Tenancy::share_of(std::string_view name) const {
  const auto found = core_.settings.namespaces.find(name);
  const uint64_t bytes = found == core_.settings.namespaces.end() ? 0 : found->second.reserved_bytes;
  return all_reserved_bytes_ <= space_bytes_
             ? bytes
             : static_cast<uint64_t>(static_cast<__uint128_t>(bytes) * space_bytes_ / all_reserved_bytes_);
}

// Namespaces that have left the settings count too, without a visit to each.
uint64_t Tenancy::common_taken(Measure measure) const {
  uint64_t bytes = (core_.tree.accounts().total().*measure)();
  for (const auto& [name, quota] : core_.settings.namespaces) {
    if (quota.reserved_bytes > 0) {
      bytes -= std::min((account_of(name).*measure)(), share_of(name));
    }
  }
  return bytes;
}

uint64_t Tenancy::largest_bytes(std::string_view name) const {
  return std::min(quota_of(name), share_of(name) + common_bytes_);
}

uint64_t Tenancy::room_bytes(std::string_view name, uint64_t step_bytes) const {
  const uint64_t kept = account_of(name).kept_bytes();
  uint64_t all_kept = core_.tree.accounts().total().kept_bytes();
  uint64_t common_kept = common_taken(&Account::kept_bytes);
  // Files go whole and never take their owner below its share, so up to one file above that may have to stay.
  for (const auto& [other, quota] : core_.settings.namespaces) {
    if (quota.reserved_bytes > 0 && other != name) {
      const Account account = account_of(other);
      const uint64_t share = share_of(other);
      const uint64_t staying = std::min(account.used_bytes(), share + account.largest_file_bytes);
      all_kept += minus(staying, account.kept_bytes());
      common_kept += minus(staying, std::max(share, account.kept_bytes()));
    }
  }
  const uint64_t common = minus(common_bytes_, common_kept);
  return std::min({minus(quota_of(name), kept), minus(share_of(name), kept) + common - common % step_bytes,
                   minus(space_bytes_, all_kept)});
}

uint64_t Tenancy::room_bytes(std::string_view name) const {
  return room_bytes(name, 1);
}

uint64_t Tenancy::disclosed_room_bytes(std::string_view name) const {
  return room_bytes(name, core_.settings.namespaces.empty() ? 1 : core_.settings.capacity_bytes / 16);
}

bool Tenancy::exceeds_quota(std::string_view name, uint64_t bytes) const {
  return account_of(name).used_bytes() + bytes > quota_of(name);
}

bool Tenancy::exceeds_common(std::string_view name, uint64_t bytes) const {
  const uint64_t wanted = minus(bytes, minus(share_of(name), account_of(name).used_bytes()));
  return wanted > 0 && common_taken(&Account::used_bytes) + wanted > common_bytes_;
}

Entry* Tenancy::own_victim(std::string_view name) const {
  return core_.tree.next_victim(core_.settings.eviction, name);
}

Entry* Tenancy::common_victim(std::string_view name, uint64_t bytes) const {
  return core_.tree.next_victim(core_.settings.eviction, [&](const Entry& entry) {
    const std::string& owner = entry.scope->key.namespace_name;
    const uint64_t used = entry.scope->account->used_bytes();
    return owner == name ? used + bytes > share_of(owner)
                         : used - disk_bytes_of(entry.file.bytes) >= share_of(owner);
  });
}

bool is_at_limit(const Settings& settings, uint64_t own, uint64_t total, uint64_t limit) {
  return total >= limit && (settings.namespaces.empty() || own >= limit / settings.namespaces.size());
}

}  // namespace statecache::store
