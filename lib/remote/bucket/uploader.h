// Writes stored prefixes to the bucket, from a queue and on threads of its own. Thread-safe.
#pragma once

#include <thread>

#include "remote/bucket/shared_objects.h"
#include "remote/bucket/upload_queue.h"
#include "remote/results.h"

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

  // For what one put stored. It sends no request.
  void upload(std::span<const store::PrefixRef> prefixes, uint64_t reused_tokens,
              std::chrono::milliseconds time_to_live);
  // Keeps the bucket's copy of a hit from expiring. It touches only memory.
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
  struct Planned;

  void run();
  // Writes those objects of the prefixes that the bucket lacks, and gives a result for each. Unless that is
  // Unavailable, Busy or VersionMismatch, no later try would do better.
  std::vector<Status> upload_now(std::span<const UploadQueue::Item> items);
  Result<Planned> plan(const store::PrefixRef& prefix);
  Status upload_prompt(const UploadQueue::Item& item, const Planned& planned);
  // For blocks under one view. If it fails, they all have.
  Status upload_keyed(std::span<const Planned> blocks, std::span<Status> results);
  // Gives false if the prefix was lately queued, so that a hit needn't renew it.
  bool start_renewal(const store::PrefixRef& prefix, std::chrono::milliseconds time_to_live);

  SharedObjects& shared_;
  store::Exporter& store_;
  UploadQueue queue_;
  SeenNames renewed_hits_;
  SeenNames replaced_ends_;  // a chat's turns are uploaded side by side, so the next may overtake one
  util::Guarded<std::vector<RecentUpload>> recent_;
  std::atomic<uint64_t> uploaded_objects_ = 0;
  std::vector<std::jthread> threads_;  // last, so that they end first
};

}  // namespace statecache::remote
