#include "store/space/retention_table.h"

#include "store/requests.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {

void RetentionTable::insert(const Key& key, Retention& retention, const ExtentPtr& extent) {
  if (retention.extents.insert(extent).second) {
    evictor_.retain(*extent);
    ++namespaces_[key.first].files;
    ++files_;
  }
}

void RetentionTable::erase_where(const Key& key, Retention& retention, const ExtentTree::Filter& goes) {
  const size_t erased = std::erase_if(retention.extents, [&](const ExtentPtr& extent) {
    const bool is_going = goes(*extent);
    if (is_going) {
      evictor_.stop_retaining(*extent);
    }
    return is_going;
  });
  namespaces_[key.first].files -= erased;
  files_ -= erased;
}

Status RetentionTable::check_limits(const Settings& settings, const Key& key,
                                    std::span<const ExtentPtr> added) const {
  const auto counted = namespaces_.find(key.first);
  const Count own = counted == namespaces_.end() ? Count() : counted->second;
  if ((!retentions_.contains(key) && is_at_limit(settings, own.retentions, size(), kMaxRetentions)) ||
      is_at_limit(settings, own.files + added.size(), files_ + added.size(), kMaxRetainedFiles)) {
    return util::fail(ErrorCode::Busy, "there is room for {} retentions, of {} files in all", kMaxRetentions,
                      kMaxRetainedFiles);
  }
  uint64_t new_bytes = 0;
  for (const ExtentPtr& extent : added) {
    new_bytes += extent->tree.retentions == 0 ? extent->disk_bytes() : 0;
  }
  const uint64_t bytes = evictor_.retained_bytes(key.first) + new_bytes;
  if (const uint64_t limit = max_retained_bytes(settings, key.first); new_bytes > 0 && bytes > limit) {
    return util::fail(ErrorCode::NoSpace, "the namespace would retain {}, and its limit is {}",
                      util::format_bytes(bytes), util::format_bytes(limit));
  }
  return {};
}

Status RetentionTable::add(const Settings& settings, const Key& key, std::span<const ExtentPtr> extents,
                           int64_t expires_us) {
  const auto is_removed = [](const Extent& extent) { return extent.refs.is_removed(); };
  std::vector<ExtentPtr> added(extents.begin(), extents.end());
  std::erase_if(added, [&](const ExtentPtr& extent) { return is_removed(*extent); });
  std::ranges::sort(added, std::less<>(), &ExtentPtr::get);
  added.erase(std::unique(added.begin(), added.end()), added.end());
  if (added.empty() && !retentions_.contains(key)) {
    return {};
  }
  SC_TRY(check_limits(settings, key, added));
  const auto [found, is_new] = retentions_.try_emplace(key);
  Retention& retention = found->second;
  namespaces_[key.first].retentions += is_new ? 1 : 0;
  if (retention.extents.size() > 2 * retention.pruned_size) {
    erase_where(key, retention, is_removed);
    retention.pruned_size = retention.extents.size();
  }
  for (const ExtentPtr& extent : added) {
    insert(key, retention, extent);
  }
  by_expiry_.erase({retention.expires_us, key});
  retention.expires_us = std::max(retention.expires_us, expires_us);
  by_expiry_.emplace(retention.expires_us, key);
  return {};
}

void RetentionTable::remove(const Key& key) {
  const auto found = retentions_.find(key);
  if (found == retentions_.end()) {
    return;
  }
  erase_where(key, found->second, [](const Extent&) { return true; });
  if (--namespaces_[key.first].retentions == 0) {
    namespaces_.erase(key.first);
  }
  by_expiry_.erase({found->second.expires_us, found->first});
  retentions_.erase(found);
}

bool RetentionTable::remove_expired(int64_t now_us) {
  for (const uint64_t before = files_; !by_expiry_.empty() && by_expiry_.begin()->first <= now_us;) {
    if (before - files_ >= kNodesPerStep) {
      return true;
    }
    remove(Key(by_expiry_.begin()->second));
  }
  return false;
}

void RetentionTable::replace(std::span<const ExtentPtr> originals, const ExtentPtr& copy) {
  std::vector<ExtentPtr> retained;
  std::ranges::copy_if(originals, std::back_inserter(retained),
                       [](const ExtentPtr& original) { return original->tree.retentions > 0; });
  if (retained.empty()) {
    return;
  }
  for (auto& [key, retention] : retentions_) {
    const std::set<ExtentPtr>& own = retention.extents;
    if (std::ranges::any_of(retained, [&](const ExtentPtr& original) { return own.contains(original); })) {
      erase_where(key, retention, [](const Extent& extent) { return extent.refs.is_removed(); });
      insert(key, retention, copy);
    }
  }
}

}  // namespace statecache::store
