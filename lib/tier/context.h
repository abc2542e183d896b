// What the tier's parts share. Thread-safe.
#pragma once

#include <atomic>
#include <unordered_map>

#include "store/exchange.h"
#include "tier/claims.h"
#include "tier/clear_log.h"

namespace statecache::tier {

constexpr size_t kTransferWidth = 8;  // requests at a time, of one fetch or upload
// A put writes an older object again, so that expiry by age spares what is in use.
constexpr int64_t kRenewalAgeS = int64_t{24} * 60 * 60;

// The objects that were lately seen in the bucket, so that a hot prefix isn't asked about at every put.
class SeenObjects {
 public:
  void add(const std::string& name) {
    const std::lock_guard lock(mutex_);
    if (times_.size() >= kMaxNames) {
      times_.clear();
    }
    times_[name] = Clock::now();
  }
  void forget(const std::string& name) {
    const std::lock_guard lock(mutex_);
    times_.erase(name);
  }
  bool has(const std::string& name) const {
    const std::lock_guard lock(mutex_);
    const auto found = times_.find(name);
    return found != times_.end() && Clock::now() - found->second < kTrustTime;
  }
  // Takes the bucket's answer about an object.
  void note(const std::string& name, const std::optional<s3::Version>& version) {
    version && version->age_s < kRenewalAgeS ? add(name) : forget(name);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr size_t kMaxNames = 32768;
  static constexpr std::chrono::seconds kTrustTime{60};

  mutable std::mutex mutex_;
  std::unordered_map<std::string, Clock::time_point> times_;
};

struct Context {
  s3::Bucket& bucket;
  store::Exchange& store;
  ClearLog& clears;
  SeenObjects seen;
  Claims uploading;
  std::atomic<uint64_t> fetched_objects = 0;
  std::atomic<uint64_t> uploaded_objects = 0;
  std::atomic<uint64_t> damaged_objects = 0;
};

}  // namespace statecache::tier
