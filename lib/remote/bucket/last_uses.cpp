#include "remote/bucket/last_uses.h"

#include "remote/bucket/label.h"
#include "remote/envelope.h"
#include "remote/parallel.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr size_t kMaxReadLogs = 65536;
constexpr size_t kMaxEntries = 1 << 21;  // about 100 MB of memory
// An upload follows its put, by another clock. One that is later than this was for a put that isn't logged.
constexpr int64_t kMaxUploadDelayS = 300;

Status remove_all(s3::Bucket& bucket, const std::vector<std::string>& names) {
  return in_parallel(names.size(), kSweepWidth, [&](size_t i) { return bucket.remove(names[i]); });
}

Result<s3::Page> list_logs(s3::Bucket& bucket, const std::string& from, const std::string& after) {
  SC_ASSIGN(s3::Page page, bucket.list(kUsesFolder, s3::kMaxPageObjects, from, from.empty() ? after : ""));
  std::erase_if(page.objects,
                [&](const s3::Object& object) { return !is_use_log(object.key) || object.key <= after; });
  return page;
}

}  // namespace

Status LastUses::read(std::span<const s3::Object> objects) {
  std::vector<Result<std::vector<Use>>> logs(objects.size(), std::vector<Use>());
  SC_TRY(in_parallel(objects.size(), kSweepWidth, [&](size_t i) -> Status {
    const auto text = bucket_.get_text(objects[i].key, kMaxEnvelopeBytes);
    if (!text && text.error().code != ErrorCode::Damaged) {
      return text.error();
    }
    if (text && *text) {
      logs[i] = unseal_uses(objects[i].key, (*text)->content);
    }
    return {};
  }));
  for (size_t i = 0; i < objects.size() && entries_.size() < kMaxEntries; ++i) {
    const auto log = static_cast<uint32_t>(logs_.size());
    logs_.push_back(
        {.name = objects[i].key,
         .is_from_later_release = !logs[i] && logs[i].error().code == ErrorCode::VersionMismatch});
    if (!logs[i]) {
      continue;
    }
    // A clock that is ahead mustn't keep its daemon's objects for ever.
    const int64_t latest_us = (objects[i].modified_s + 1) * kMicrosecondsPerSecond;
    for (const Use& use : *logs[i]) {
      const Entry entry{std::min(use.used_us, latest_us), use.position, log};
      if (Entry& known = entries_.try_emplace(use.id, entry).first->second; known.used_us < entry.used_us) {
        known = entry;
      }
    }
  }
  return {};
}

Status LastUses::load() {
  s3::Page page;
  do {
    SC_ASSIGN(page, list_logs(bucket_, page.next, ""));
    for (std::span<const s3::Object> left = page.objects; !left.empty();) {
      if (logs_.size() >= kMaxReadLogs || entries_.size() >= kMaxEntries) {
        return {};
      }
      const size_t count = std::min(left.size(), kSweepWidth);
      SC_TRY(read(left.first(count)));
      left = left.subspan(count);
    }
  } while (!page.next.empty());
  return {};
}

std::vector<LastUses::Entry> LastUses::entries_of(const s3::Object& object, const Place& place) const {
  std::vector<Entry> entries;
  const auto add = [&](uint64_t id) {
    if (const auto found = entries_.find(id); found != entries_.end()) {
      entries.push_back(found->second);
    }
  };
  if (place.tags.empty()) {
    add(use_id_of(object.key));
  }
  for (const uint64_t tag : place.tags) {
    add(use_id_of(place.folder, tag));
  }
  return entries;
}

Rank LastUses::rank_of(const s3::Object& object, const Place& place) const {
  const std::vector<Entry> entries = entries_of(object, place);
  Rank rank{(object.modified_s - (entries.empty() ? 0 : kMaxUploadDelayS)) * kMicrosecondsPerSecond};
  for (const Entry& entry : entries) {
    rank = std::max(rank, Rank{entry.used_us, -int64_t{entry.position}});
  }
  return rank;
}

void LastUses::keep(const s3::Object& object, const Place& place) {
  for (const Entry& entry : entries_of(object, place)) {
    logs_[entry.log].is_needed = true;
  }
}

void LastUses::keep_none() {
  for (Log& log : logs_) {
    log.is_needed = false;
  }
}

Status LastUses::remove_needless_logs() {
  std::vector<std::string> names;
  for (const Log& log : logs_) {
    if (!log.is_needed && !log.is_from_later_release) {
      names.push_back(log.name);
    }
  }
  SC_TRY(remove_all(bucket_, names));
  const bool is_at_limit = logs_.size() >= kMaxReadLogs || entries_.size() >= kMaxEntries;
  return is_at_limit ? remove_use_logs(bucket_, logs_.back().name) : Status();
}

Status remove_use_logs(s3::Bucket& bucket, const std::string& after) {
  s3::Page page;
  do {
    SC_ASSIGN(page, list_logs(bucket, page.next, after));
    std::vector<std::string> names;
    std::ranges::transform(page.objects, std::back_inserter(names), &s3::Object::key);
    SC_TRY(remove_all(bucket, names));
  } while (!page.next.empty());
  return {};
}

}  // namespace statecache::remote
