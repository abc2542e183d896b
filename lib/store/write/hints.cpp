#include "store/write/hints.h"

#include "util/clock.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::store {
namespace {

Status check_name(const std::string& name) {
  if (name.empty() || name.size() > kMaxRetentionNameBytes) {
    return util::invalid("a retention's name has {} bytes, expected 1 to {}", name.size(),
                         kMaxRetentionNameBytes);
  }
  return {};
}

uint64_t tokens_of(std::span<const LeasePtr> hits) {
  uint64_t tokens = 0;
  for (const LeasePtr& hit : hits) {
    tokens += hit->match.tokens;
  }
  return tokens;
}

// Neighbouring keyed blocks mostly share one.
std::vector<ExtentPtr> files_of(std::span<const LeasePtr> hits) {
  std::vector<ExtentPtr> files;
  for (const LeasePtr& hit : hits) {
    std::ranges::copy(hit->refs.extents(), std::back_inserter(files));
  }
  files.erase(std::unique(files.begin(), files.end()), files.end());
  return files;
}

}  // namespace

Result<std::vector<LeasePtr>> Hints::find(const Caller& caller, const HintSubject& subject) {
  return std::visit([&](const auto& request) { return lookups_.peek(caller, request); }, subject);
}

Result<uint64_t> Hints::prefetch(const Caller& caller, const HintSubject& subject) {
  SC_ASSIGN(const std::vector<LeasePtr> hits, find(caller, subject));
  if (!hits.empty()) {
    LeasePart whole{hits.front()->parts.front().manifest};
    for (const ExtentPtr& extent : files_of(hits)) {
      whole.ranges.push_back({extent, extent->tokens});
    }
    read_ahead_.prefetch(std::move(whole));
  }
  return tokens_of(hits);
}

Result<uint64_t> Hints::retain(const Caller& caller, const HintSubject& subject, const std::string& name,
                               std::chrono::milliseconds duration) {
  SC_TRY(check_name(name));
  if (duration.count() <= 0 || duration > kMaxRetentionTime) {
    return util::invalid("the retention is for {} ms, expected 1 to {}", duration.count(),
                         kMaxRetentionTime.count());
  }
  SC_ASSIGN(const std::vector<LeasePtr> hits, find(caller, subject));
  std::vector<ExtentPtr> files = files_of(hits);
  const auto settings = settings_.get();
  const int64_t expires_us = util::now_us() + duration / std::chrono::microseconds(1);
  SC_TRY(committer_.call([&](Catalog& catalog) {
    for (ExtentPtr& file : files) {
      // A reference keeps an extent from eviction, but not from a merge.
      file = catalog.tree().map().follow_merge(file);
    }
    return catalog.retentions().add(*settings, {caller.namespace_name, name}, files, expires_us);
  }));
  return tokens_of(hits);
}

Status Hints::release(const Caller& caller, const std::string& name) {
  SC_TRY(check_name(name));
  committer_.call([&](Catalog& catalog) { catalog.retentions().remove({caller.namespace_name, name}); });
  return {};
}

}  // namespace statecache::store
