#include "store/budget.h"

#include "manifest/stored_size.h"
#include "store/rating.h"
#include "store/tenancy.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// The capacity, or less where the file system would fall below its floor first.
uint64_t limit_bytes(const Core& core, const DiskSpace& disk) {
  const uint64_t on_disk = core.tree.disk_bytes() + core.overhead_bytes + core.written_bytes;
  return std::min(core.settings.capacity_bytes,
                  minus(on_disk + disk.free_bytes, min_free_bytes(core.settings, disk)));
}

Tenancy tenancy_of(Core& core, const DiskSpace& disk) {
  return {core, minus(limit_bytes(core, disk), core.overhead_bytes)};
}

// The next to go while a quota, the common space or the capacity is exceeded.
Entry* surplus_entry(Core& core, const Tenancy& tenancy) {
  for (const auto& [name, quota] : core.settings.namespaces) {
    if (Entry* victim = tenancy.exceeds_quota(name, 0) ? tenancy.own_victim(name) : nullptr) {
      return victim;
    }
  }
  Entry* victim = tenancy.is_common_overfull() ? tenancy.common_victim({}, 0) : nullptr;
  if (victim == nullptr && used_bytes(core) > core.settings.capacity_bytes) {
    // The capacity comes before the shares.
    victim = core.tree.next_victim(core.settings.eviction, [](const Entry&) { return true; });
  }
  return victim;
}

bool evict(Core& core, Entry* victim) {
  if (victim == nullptr) {
    return false;
  }
  ++core.counters.evicted_files;
  core.counters.evicted_bytes += disk_bytes_of(victim->file.bytes);
  rate_what_is_left(core, *victim);
  core.tree.remove(*victim, StopReason::Evicted);
  return true;
}

uint64_t early_window_bytes(const Manifest& manifest, uint64_t tokens) {
  uint64_t bytes = 0;
  for (uint32_t tensor = 0; tensor < manifest.tensors().size(); ++tensor) {
    const TensorSpec& spec = manifest.tensors()[tensor];
    if (const auto values = model::row_values(manifest, tensor, tokens); values && spec.window > 1) {
      bytes +=
          model::nominal_bytes(spec, manifest.block_tokens(), window_of(spec.window, tokens).begin, *values);
    }
  }
  return bytes;
}

}  // namespace

uint64_t used_bytes(const Core& core) {
  return core.tree.accounts().total().used_bytes() + core.overhead_bytes;
}

uint64_t with_compaction_room(uint64_t overhead_bytes, const Settings& settings) {
  const uint64_t index_bytes = overhead_bytes - std::min(overhead_bytes, DataDir::kShards * disk_bytes_of(1));
  return overhead_bytes + std::min(index_bytes, settings.capacity_bytes / 16);
}

uint64_t min_free_bytes(const Settings& settings, const DiskSpace& disk) {
  return settings.min_free_bytes.value_or(std::min<uint64_t>(disk.total_bytes / 20, 1 << 30));
}

uint64_t largest_prefix_bytes(Core& core, const DiskSpace& disk, const std::string& namespace_name) {
  return tenancy_of(core, disk).largest_bytes(namespace_name);
}

uint64_t disclosed_room_bytes(Core& core, const DiskSpace& disk, const std::string& namespace_name) {
  return tenancy_of(core, disk).disclosed_room_bytes(namespace_name);
}

Status check_room(Core& core, const DiskSpace& disk, const std::string& namespace_name, uint64_t bytes) {
  const bool is_tenant = !core.settings.namespaces.empty();
  // Far below the floor someone else is filling the disk, and would only take what we gave up.
  if (const uint64_t floor = min_free_bytes(core.settings, disk); disk.free_bytes < floor / 2) {
    return is_tenant ? util::fail(ErrorCode::NoSpace, "the disk has less free than min_free")
                     : util::fail(ErrorCode::NoSpace, "the disk has {} free, and min_free is {}",
                                  util::format_bytes(disk.free_bytes), util::format_bytes(floor));
  }
  const Tenancy tenancy = tenancy_of(core, disk);
  if (bytes <= tenancy.room_bytes(namespace_name)) {
    return {};
  }
  if (is_tenant) {
    return util::fail(
        ErrorCode::NoSpace,
        "it needs {}, more than the namespace has room for; its leases, pins and puts in flight hold {}",
        util::format_bytes(bytes), util::format_bytes(core.tree.accounts().of(namespace_name).kept_bytes()));
  }
  return util::fail(ErrorCode::NoSpace,
                    "it needs {}, but leases, pins and puts in flight hold {} of the store's {}",
                    util::format_bytes(bytes), util::format_bytes(core.tree.accounts().total().kept_bytes()),
                    util::format_bytes(tenancy.largest_bytes(namespace_name)));
}

Status reserve(Core& core, const DiskSpace& disk, const std::string& namespace_name, uint64_t bytes) {
  SC_TRY(check_room(core, disk, namespace_name, bytes));
  const uint64_t limit = limit_bytes(core, disk);
  const Tenancy tenancy = tenancy_of(core, disk);
  while (true) {
    const bool is_over_quota = tenancy.exceeds_quota(namespace_name, bytes);
    if (!is_over_quota && used_bytes(core) + bytes <= limit &&
        !tenancy.exceeds_common(namespace_name, bytes)) {
      break;
    }
    if ((is_over_quota || !evict(core, tenancy.common_victim(namespace_name, bytes))) &&
        !evict(core, tenancy.own_victim(namespace_name))) {
      return util::fail(ErrorCode::NoSpace, "it needs {}, and nothing more can be evicted",
                        util::format_bytes(bytes));
    }
  }
  core.tree.accounts().add(namespace_name, &Account::put_bytes, bytes);
  return {};
}

void unreserve(Core& core, const std::string& namespace_name, uint64_t bytes) {
  core.tree.accounts().subtract(namespace_name, &Account::put_bytes, bytes);
}

bool evict_to_capacity(Core& core, size_t max_count) {
  const Tenancy tenancy(core, minus(core.settings.capacity_bytes, core.overhead_bytes));
  for (; max_count > 0; --max_count) {
    if (!evict(core, surplus_entry(core, tenancy))) {
      return false;
    }
  }
  return true;
}

bool expire(Core& core, size_t max_count) {
  const int64_t life_us = core.settings.time_to_live / std::chrono::microseconds(1);
  const int64_t cutoff_us = core.now_us() - life_us;
  for (; max_count > 0; --max_count) {
    Entry* oldest = core.tree.longest_unused();
    if (life_us == 0 || oldest == nullptr || oldest->usage.last_used_us > cutoff_us) {
      return false;
    }
    ++core.counters.expired_files;
    core.tree.remove(*oldest, StopReason::Expired);
  }
  return true;
}

uint64_t prefix_disk_bytes(const Manifest& manifest, uint64_t tokens, uint64_t stored_bytes) {
  const uint64_t block_tokens = manifest.block_tokens();
  uint64_t files = (tokens + block_tokens - 1) / block_tokens + 1;
  for (const uint32_t window : window_sizes(manifest)) {
    files += window_of(window, tokens).size() / block_tokens + 2;
  }
  const uint64_t token_bytes = sizeof(uint32_t) * manifest.batch() * std::min(tokens, block_tokens);
  const uint64_t file_overhead =
      disk_bytes_of(1) + kEntryRecordBytes + token_bytes + kSegmentRecordBytes * manifest.tensors().size();
  return stored_bytes + stored_bytes / 512 + files * file_overhead;
}

uint64_t fitting_tokens(const Manifest& manifest, uint64_t tokens, uint64_t bytes, bool all_window_rows) {
  const auto fits = [&](uint64_t length) {
    const auto size = manifest.size(length);
    if (!size || size->stored_bytes > bytes) {
      return false;
    }
    uint64_t needed = prefix_disk_bytes(manifest, length, size->stored_bytes);
    if (all_window_rows) {
      needed += window_sizes(manifest).size() * prefix_disk_bytes(manifest, length, 0) +
                early_window_bytes(manifest, length);
    }
    return needed <= bytes;
  };
  uint64_t low = 0;
  while (low < tokens) {
    const uint64_t middle = low + (tokens - low + 1) / 2;
    if (fits(middle)) {
      low = middle;
    } else {
      tokens = middle - 1;
    }
  }
  return low;
}

}  // namespace statecache::store
