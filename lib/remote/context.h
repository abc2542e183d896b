// What the tier's parts share. Thread-safe.
#pragma once

#include <atomic>
#include <unordered_map>

#include "remote/claims.h"
#include "remote/clear_log.h"
#include "remote/label.h"
#include "store/exchange.h"
#include "util/clock.h"

namespace statecache::remote {

constexpr size_t kTransferWidth = 8;  // requests at a time, of one fetch or upload
// A put writes an older object again, so that expiry by age spares what is in use.
constexpr int64_t kRenewalAgeS = int64_t{24} * 60 * 60;

// The objects that were lately seen in the bucket, so that a hot prefix isn't asked about at every put.
class SeenObjects {
 public:
  // That holds until the next clear or eviction after `generation`, and until the object needs renewing.
  void add(const std::string& name, int64_t generation, const Label& label) {
    const std::lock_guard lock(mutex_);
    if (seen_.size() >= kMaxNames) {
      seen_.clear();
    }
    seen_[name] = {generation, std::min(util::now_us() + kTrustTimeUs, label.renewal_us())};
  }
  void forget(const std::string& name) {
    const std::lock_guard lock(mutex_);
    seen_.erase(name);
  }
  bool has(const std::string& name, int64_t generation) const {
    const std::lock_guard lock(mutex_);
    const auto found = seen_.find(name);
    return found != seen_.end() && found->second.generation == generation &&
           util::now_us() < found->second.until_us;
  }

 private:
  static constexpr size_t kMaxNames = 32768;
  static constexpr int64_t kTrustTimeUs = 60'000'000;

  struct Seen {
    int64_t generation = 0;
    int64_t until_us = 0;
  };

  mutable std::mutex mutex_;
  std::unordered_map<std::string, Seen> seen_;
};

// The objects that this daemon wrote since its last poll. Whoever cleared or evicted them meanwhile may have
// looked for them too early, so this daemon deletes them.
class RecentUploads {
 public:
  struct Upload {
    std::string name;
    int64_t generation = 0;
    std::vector<store::EntryRef> entries;
  };

  // Past the limit, they are left to gc.
  void add(Upload upload) {
    const std::lock_guard lock(mutex_);
    if (uploads_.size() < kMaxUploads) {
      uploads_.push_back(std::move(upload));
    }
  }
  std::vector<Upload> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(uploads_, {});
  }

 private:
  static constexpr size_t kMaxUploads = 65536;

  std::mutex mutex_;
  std::vector<Upload> uploads_;
};

struct Context {
  s3::Bucket& bucket;
  store::Exchange& store;
  ClearLog& clears;
  SeenObjects seen;
  Claims uploading;
  RecentUploads recent_uploads;
  std::atomic<uint64_t> fetched_objects = 0;
  std::atomic<uint64_t> uploaded_objects = 0;
  std::atomic<uint64_t> damaged_objects = 0;

  // Takes the bucket's answer about an object. Gives its label, unless it is absent or has expired.
  std::optional<Label> note(const View& view, const std::string& name,
                            const std::optional<s3::Version>& version) {
    const Label label = version ? Label::of(*version, store.time_to_live()) : Label();
    const bool is_alive = version && !label.has_expired();
    const bool may_be_evicted = label.generation < view.generation && view.evictions->may_affect(view.scope);
    if (is_alive && version->age_s < kRenewalAgeS && !may_be_evicted) {
      seen.add(name, view.generation, label);
    } else {
      seen.forget(name);
    }
    return is_alive ? std::optional(label) : std::nullopt;
  }
};

}  // namespace statecache::remote
