#include "remote/bucket/sweep.h"

#include <map>

#include "remote/bucket/evicted_objects.h"
#include "remote/bucket/last_uses.h"
#include "remote/parallel.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

using Judge = std::function<bool(const s3::Object&, const Place&)>;

// Deletes what was cleared and what `must_go` picks, and the manifest of a folder that keeps nothing else.
Status sweep(SharedObjects& shared, const std::string& prefix, const Judge& must_go, Swept& swept) {
  const ClearRules rules = shared.clears().rules();
  std::string folder;
  bool is_cleared = false;
  bool keeps_any = false;
  util::Mutex mutex;  // guards `swept`
  swept.objects = swept.bytes = 0;
  s3::Page page;
  do {
    SC_ASSIGN(page, shared.bucket().list(prefix, s3::kMaxPageObjects, page.next));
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
      if (is_cleared || (must_go && (place->is_manifest ? !keeps_any : must_go(object, *place)))) {
        doomed.push_back(object);
      } else {
        keeps_any = true;
        ++swept.objects;
        swept.bytes += object.bytes;
      }
    }
    const auto remove = [&](size_t i) -> Status {
      shared.forget(doomed[i].key);
      SC_TRY(shared.bucket().remove(doomed[i].key));
      const util::MutexLock lock(mutex);
      ++swept.removed_objects;
      swept.removed_bytes += doomed[i].bytes;
      return {};
    };
    SC_TRY(in_parallel(doomed.size(), kSweepWidth, remove));
  } while (!page.next.empty());
  return {};
}

// Tells `uses` which objects stay.
Status remove_expired_and_coldest(SharedObjects& shared, LastUses& uses, uint64_t max_bytes, Swept& swept) {
  // Two passes over the names keep only a total for each rank in memory: by the hour, past a day.
  constexpr int64_t kHourUs = 3'600'000'000;
  const int64_t day_ago_us = util::now_us() - 24 * kHourUs;
  const auto rank_of = [&](const s3::Object& object, const Place& place) {
    Rank rank = uses.rank_of(object, place);
    rank.used_us -= rank.used_us < day_ago_us ? rank.used_us % kHourUs : 0;
    return rank;
  };
  std::map<Rank, uint64_t> bytes_by_rank;
  const auto settings = shared.store_settings();
  std::map<std::string, std::chrono::milliseconds> lives;
  for (const auto& [name, own] : settings->namespaces) {
    lives.emplace(folder_of_namespace(name), store::time_to_live_in(*settings, name));
  }
  const Judge count = [&](const s3::Object& object, const Place& place) {
    const auto own = lives.find(place.namespace_folder);
    if (Label::of(object, own == lives.end() ? settings->time_to_live : own->second).has_expired()) {
      return true;
    }
    bytes_by_rank[rank_of(object, place)] += object.bytes;
    uses.keep(object, place);
    return false;
  };
  SC_TRY(sweep(shared, std::string(kDataFolder), count, swept));
  if (swept.bytes <= max_bytes) {
    return {};
  }
  uint64_t excess = swept.bytes - max_bytes;
  Rank cutoff{INT64_MAX};
  for (const auto& [rank, bytes] : bytes_by_rank) {
    if (bytes >= excess) {
      cutoff = rank;
      break;
    }
    excess -= bytes;
  }
  uses.keep_none();
  const Judge is_among_coldest = [&](const s3::Object& object, const Place& place) {
    const Rank rank = rank_of(object, place);
    if (rank > cutoff || (rank == cutoff && excess == 0)) {
      uses.keep(object, place);
      return false;
    }
    excess -= rank == cutoff ? std::min(excess, object.bytes) : 0;
    return true;
  };
  return sweep(shared, std::string(kDataFolder), is_among_coldest, swept);
}

Status remove_versions(SharedObjects& shared, const std::vector<s3::ObjectVersion>& versions) {
  return in_parallel(versions.size(), kSweepWidth,
                     [&](size_t i) { return shared.bucket().remove_version(versions[i]); });
}

// `page` is the first of the prefix's listing. Sets `has_versions` if it finds any to remove.
Status remove_listed_versions(SharedObjects& shared, const std::string& prefix, s3::VersionPage page,
                              bool& has_versions) {
  // A delete marker goes only after the versions under it, or else one of those would be current again.
  std::vector<s3::ObjectVersion> markers;
  for (bool is_last = false; !is_last;) {
    is_last = page.next_key.empty();
    // The next page starts from a version that may be about to go.
    SC_ASSIGN(s3::VersionPage next,
              is_last ? s3::VersionPage() : shared.bucket().list_versions(prefix, page));
    std::vector<s3::ObjectVersion> doomed;
    for (const s3::ObjectVersion& version : page.versions) {
      const bool is_ours = Place::parse(version.key) || is_use_log(version.key);
      if (is_ours && (version.is_delete_marker || !version.is_latest)) {
        (version.is_latest ? markers : doomed).push_back(version);
        has_versions = true;
      }
    }
    SC_TRY(remove_versions(shared, doomed));
    doomed.clear();
    for (s3::ObjectVersion& marker : std::exchange(markers, {})) {
      const bool goes_on = !next.versions.empty() && next.versions.front().key == marker.key;
      (goes_on ? markers : doomed).push_back(std::move(marker));
    }
    SC_TRY(remove_versions(shared, doomed));
    page = std::move(next);
  }
  return {};
}

}  // namespace

Status remove_cleared(SharedObjects& shared, const store::ModelFilter& filter, Swept& swept) {
  const std::string prefix = common_prefix(filter);
  SC_TRY(sweep(shared, prefix, nullptr, swept));
  SC_TRY(remove_old_versions(shared, prefix));
  if (filter.namespace_name || filter.manifest) {
    return {};
  }
  SC_TRY(remove_use_logs(shared.bucket()));
  return remove_old_versions(shared, std::string(kUsesFolder));
}

Status collect_garbage(SharedObjects& shared, uint64_t max_bytes, Swept& swept) {
  // Its failure mustn't keep the bucket from being bounded.
  const Status evicted = remove_all_evicted(shared, swept);
  LastUses uses(shared.bucket());
  SC_TRY(uses.load());
  SC_TRY(remove_expired_and_coldest(shared, uses, max_bytes, swept));
  SC_TRY(remove_old_versions(shared, std::string(kDataFolder)));
  SC_TRY(uses.remove_needless_logs());
  SC_TRY(remove_old_versions(shared, std::string(kUsesFolder)));
  return evicted;
}

Status remove_old_versions(SharedObjects& shared, const std::string& prefix) {
  auto page = shared.bucket().list_versions(prefix, {});
  bool has_versions = false;
  const Status removed =
      page ? remove_listed_versions(shared, prefix, *std::move(page), has_versions) : page.error();
  // A bucket without versions needs neither that listing nor the permission for it.
  if (!removed && (has_versions || shared.bucket().has_shown_versions())) {
    return util::fail(
        removed.error().code,
        "the bucket keeps versions of deleted objects, which stay readable; deleting them takes "
        "s3:ListBucketVersions and s3:DeleteObjectVersion, and no lock on them: {}",
        removed.error().message);
  }
  return {};
}

}  // namespace statecache::remote
