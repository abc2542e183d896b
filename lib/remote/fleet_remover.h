// Clears and evictions that reach the whole fleet. Each takes effect in this daemon at once. It is then sent,
// and the bucket's objects that it voids are deleted, one command at a time on a thread of its own.
// Thread-safe.
#pragma once

#include "remote/bucket/uploader.h"
#include "remote/peers/directory.h"

namespace statecache::remote {

// A command answers by then if it isn't sent, or if the bucket has been silent that long. Its work goes on.
constexpr std::chrono::seconds kClearDeadline{10};

class FleetRemover {
 public:
  // It borrows them all. Without a bucket, it has a directory in place of `shared` and `uploader`.
  FleetRemover(ClearLog& clears, ClearSync& primary, store::Remover& store, SharedObjects* shared,
               Uploader* uploader, peers::Directory* directory)
      : clears_(clears),
        primary_(primary),
        store_(store),
        shared_(shared),
        uploader_(uploader),
        directory_(directory) {}

  // As in Tier.
  Result<Cleared> clear(const store::ModelFilter& filter);
  Result<Cleared> evict(const Digest& prefix);
  Result<Cleared> evict_writer(const std::string& writer);
  Result<Cleared> evict_salt(std::span<const uint64_t> marks);

  // Exchanges clears with the fleet. It doesn't wait for an operator's command.
  Status poll();

 private:
  using Job = std::function<Result<Cleared>()>;

  // Keeps polls from deleting the objects that a command is going to count, while the result lives.
  std::shared_ptr<void> begin_command();
  // Runs the job on the thread, and waits for it within kClearDeadline.
  Result<Cleared> finish(std::shared_ptr<void> command, const store::Removed& local, const Job& job);
  uint64_t answered_requests() const;
  Status check_room_for_eviction() const;

  // For the thread.
  Cleared send_and_sweep(const store::Removed& local);
  Result<Cleared> evict_unshared_nodes(std::span<const store::NodeSpan> path, store::Removed removed);
  Result<Cleared> evict_earlier_turns(std::span<const store::NodeSpan> path, const store::Removed& removed);
  Status sweep_sent(Swept& swept);

  ClearLog& clears_;
  ClearSync& primary_;
  store::Remover& store_;
  SharedObjects* const shared_;
  Uploader* const uploader_;
  peers::Directory* const directory_;
  std::atomic<size_t> commands_ = 0;  // waiting or running
  util::WorkerThread thread_;         // last, so that it ends first
};

}  // namespace statecache::remote
