// Writes stored prefixes to the bucket, from a queue and on threads of its own. Thread-safe.
#pragma once

#include <thread>

#include "remote/results.h"
#include "remote/shared_objects.h"
#include "remote/upload_queue.h"

namespace statecache::remote {

// An object that this daemon wrote since its last poll. Whoever cleared or evicted it meanwhile may have
// looked for it too early, so this daemon deletes it.
struct RecentUpload {
  std::string name;
  int64_t generation = 0;
  std::vector<store::NodeRef> parts;
};

class Uploader {
 public:
  // It borrows both.
  Uploader(SharedObjects& shared, store::Exporter& store) : shared_(shared), store_(store) {}
  ~Uploader() { stop(); }

  // Goes on with the queue in that file.
  Status start(const std::string& queue_path);
  void stop() { queue_.stop(); }

  // These two return at once.
  void upload(const store::PrefixRef& prefix) { queue_.push(prefix); }
  // Keeps the bucket's copy of a hit from expiring.
  void renew(const store::PrefixRef& prefix, std::chrono::milliseconds time_to_live);

  std::vector<RecentUpload> take_recent() { return recent_.exchange({}); }
  // Past a limit, they are left to `gc`.
  void add_recent(RecentUpload upload);
  // Deletes those that were cleared or evicted before this daemon knew.
  Status remove_late(std::span<const RecentUpload> uploads);

  // Fills in the fields about uploads.
  void report(Stats& stats) const;

 private:
  class PrefixUpload;

  void run();
  // Writes those objects of a stored prefix that the bucket lacks. Unless it fails with Unavailable or Busy,
  // no later try would do better.
  Status upload_now(const store::PrefixRef& prefix);

  SharedObjects& shared_;
  store::Exporter& store_;
  UploadQueue queue_;
  SeenNames renewed_hits_;
  util::Guarded<std::vector<RecentUpload>> recent_;
  std::atomic<uint64_t> uploaded_objects_ = 0;
  std::vector<std::jthread> threads_;  // last, so that they end first
};

}  // namespace statecache::remote
