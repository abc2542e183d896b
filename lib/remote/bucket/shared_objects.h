// The bucket's objects, and what this daemon has lately learned of them. Thread-safe.
#pragma once

#include <unordered_map>

#include "remote/bucket/bundle_index.h"
#include "remote/bucket/label.h"
#include "remote/claims.h"
#include "remote/clears/clear_sync.h"
#include "remote/s3/bucket.h"
#include "store/transfer/exporter.h"
#include "util/clock.h"

namespace statecache::remote {

constexpr size_t kTransferWidth = 8;  // requests at a time, of one fetch or upload
// A put writes an older object again, so that expiry by age spares what is in use.
constexpr int64_t kRenewalAgeS = int64_t{24} * 60 * 60;

// Names that were lately seen, so that a hot prefix isn't asked about at every put. Thread-safe.
class SeenNames {
 public:
  // That holds until the next clear or eviction after `generation`, and until the object needs renewing.
  void add(const std::string& name, int64_t generation, const Label& label) {
    const Seen seen{generation, std::min(util::now_us() + kTrustTimeUs, label.renewal_us())};
    const util::MutexLock lock(mutex_);
    if (seen_.size() >= kMaxNames) {
      seen_.clear();
    }
    seen_[name] = seen;
  }
  void forget(const std::string& name) {
    const util::MutexLock lock(mutex_);
    seen_.erase(name);
  }
  bool has(const std::string& name, int64_t generation) const {
    const int64_t now_us = util::now_us();
    const util::MutexLock lock(mutex_);
    const auto found = seen_.find(name);
    return found != seen_.end() && found->second.generation == generation && now_us < found->second.until_us;
  }

 private:
  static constexpr size_t kMaxNames = 32768;
  static constexpr int64_t kTrustTimeUs = 60'000'000;

  struct Seen {
    int64_t generation = 0;
    int64_t until_us = 0;
  };

  mutable util::Mutex mutex_;
  std::unordered_map<std::string, Seen> seen_ SC_GUARDED_BY(mutex_);
};

class SharedObjects {
 public:
  // It borrows them all.
  SharedObjects(s3::Bucket& bucket, ClearLog& clears, ClearSync& clear_sync, const store::Exporter& store)
      : bucket_(bucket), clears_(clears), clear_sync_(clear_sync), store_(store) {}

  s3::Bucket& bucket() { return bucket_; }
  // Which of the objects are void.
  ClearLog& clears() { return clears_; }
  ClearSync& clear_sync() { return clear_sync_; }
  BundleIndex& bundles() { return bundles_; }
  // Zero for never.
  std::chrono::milliseconds time_to_live(const store::ModelNamespace& scope) const {
    return store::time_to_live_in(*store_.settings(), scope.namespace_name);
  }
  std::shared_ptr<const store::Settings> store_settings() const { return store_.settings(); }

  // Keeps this daemon's other threads from writing or deleting the object, for as long as the result lives.
  std::shared_ptr<void> claim(const std::string& name) { return claims_.claim(name); }

  // Whether the object is known to be there, and sound as of that generation.
  bool is_known(const std::string& name, int64_t generation) const { return seen_.has(name, generation); }
  void remember(const std::string& name, int64_t generation, const Label& label) {
    seen_.add(name, generation, label);
  }
  void forget(const std::string& name) { seen_.forget(name); }

  // Whether an object is neither due to be renewed for its age nor older than an eviction that may cover it.
  static bool needs_no_check(const View& view, const s3::Version& version, const Label& label) {
    return version.age_s < kRenewalAgeS &&
           (label.generation >= view.generation || !view.evictions->may_affect(view.scope));
  }

  // Takes the bucket's answer about an object. Gives its label, unless it is absent or has expired.
  std::optional<Label> note(const View& view, const std::string& name,
                            const std::optional<s3::Version>& version) {
    const Label label = version ? Label::of(*version, time_to_live(view.scope)) : Label();
    const bool is_alive = version && !label.has_expired();
    if (is_alive && needs_no_check(view, *version, label)) {
      remember(name, view.generation, label);
    } else {
      forget(name);
    }
    return is_alive ? std::optional(label) : std::nullopt;
  }

 private:
  s3::Bucket& bucket_;
  ClearLog& clears_;
  ClearSync& clear_sync_;
  const store::Exporter& store_;
  SeenNames seen_;
  Claims claims_;
  BundleIndex bundles_{bucket_};
};

}  // namespace statecache::remote
