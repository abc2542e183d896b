#include "tier/sweep.h"

#include <map>

#include "tier/parallel.h"
#include "util/try.h"

namespace statecache::tier {
namespace {

constexpr size_t kDeleteWidth = 16;

using Judge = std::function<bool(const s3::Object&)>;

// Deletes what was cleared and what `must_go` picks, and the manifest of a folder that keeps nothing else.
Status sweep(Context& context, const std::string& prefix, const Judge& must_go, Swept& swept) {
  const ClearRules rules = context.clears.rules();
  std::string folder;
  bool is_cleared = false;
  bool keeps_any = false;
  std::mutex mutex;
  swept.objects = swept.bytes = 0;
  s3::Page page;
  do {
    SC_ASSIGN(page, context.bucket.list(prefix, s3::kMaxPageObjects, page.next));
    std::vector<s3::Object> doomed;
    for (const s3::Object& object : page.objects) {
      const auto place = Place::parse(object.key);
      if (!place) {
        continue;
      }
      if (place->folder != folder) {
        folder = place->folder;
        is_cleared = place->generation < rules.generation_of(place->namespace_folder, place->manifest);
        keeps_any = false;
      }
      // A manifest is the last name in its folder.
      if (is_cleared || (must_go && (place->is_manifest ? !keeps_any : must_go(object)))) {
        doomed.push_back(object);
      } else {
        keeps_any = true;
        ++swept.objects;
        swept.bytes += object.bytes;
      }
    }
    const auto remove = [&](size_t i) -> Status {
      context.seen.forget(doomed[i].key);
      SC_TRY(context.bucket.remove(doomed[i].key));
      const std::lock_guard lock(mutex);
      ++swept.removed_objects;
      swept.removed_bytes += doomed[i].bytes;
      return {};
    };
    SC_TRY(in_parallel(doomed.size(), kDeleteWidth, remove));
  } while (!page.next.empty());
  return {};
}

}  // namespace

Status remove_cleared(Context& context, const store::ScopeFilter& filter, Swept& swept) {
  std::string prefix(kDataFolder);
  if (filter.namespace_name) {
    prefix += folder_of_namespace(*filter.namespace_name) + "/";
    prefix += filter.manifest ? to_hex(*filter.manifest) + "/" : "";
  }
  return sweep(context, prefix, nullptr, swept);
}

Status collect_garbage(Context& context, uint64_t max_bytes, Swept& swept) {
  // Two passes over the names keep only a total for each time in memory: by the hour, past a day.
  const int64_t now_s = std::chrono::system_clock::now().time_since_epoch() / std::chrono::seconds(1);
  const auto time_of = [&](const s3::Object& object) {
    return object.modified_s - (now_s - object.modified_s > kRenewalAgeS ? object.modified_s % 3600 : 0);
  };
  std::map<int64_t, uint64_t> bytes_by_time;
  const Judge count = [&](const s3::Object& object) {
    bytes_by_time[time_of(object)] += object.bytes;
    return false;
  };
  SC_TRY(sweep(context, std::string(kDataFolder), count, swept));
  if (swept.bytes <= max_bytes) {
    return {};
  }
  uint64_t excess = swept.bytes - max_bytes;
  int64_t cutoff = INT64_MAX;
  for (const auto& [time, bytes] : bytes_by_time) {
    if (bytes >= excess) {
      cutoff = time;
      break;
    }
    excess -= bytes;
  }
  const Judge is_among_oldest = [&](const s3::Object& object) {
    if (time_of(object) != cutoff || excess == 0) {
      return time_of(object) < cutoff;
    }
    excess -= std::min(excess, object.bytes);
    return true;
  };
  return sweep(context, std::string(kDataFolder), is_among_oldest, swept);
}

}  // namespace statecache::tier
