// Clears and evictions that reach the whole fleet: it sends this daemon's, applies the others', and deletes
// the objects that they void. They run one at a time on its own thread, so that each deletes and counts its
// own objects. Thread-safe.
#pragma once

#include "remote/uploader.h"

namespace statecache::remote {

class FleetRemover {
 public:
  // It borrows them all.
  FleetRemover(SharedObjects& shared, store::Remover& store, Uploader& uploader)
      : shared_(shared), clears_(shared.clears()), store_(store), uploader_(uploader) {}

  // As in Tier.
  Result<Cleared> clear(const store::ModelFilter& filter);
  Result<Cleared> evict(const Digest& prefix);
  Result<Cleared> evict_writer(const std::string& writer);

  // Exchanges clears with the bucket. It doesn't wait for an operator's command.
  Status poll();

 private:
  Result<Cleared> run_command(const std::function<Result<Cleared>()>& command);
  Result<Cleared> evict_now(const Digest& prefix);
  Status check_room_for_eviction() const;
  Status sweep_sent(Swept& swept);
  // Ends a clear or an eviction.
  Cleared send_and_sweep(const store::Removed& local);

  SharedObjects& shared_;
  ClearLog& clears_;
  store::Remover& store_;
  Uploader& uploader_;
  std::atomic<size_t> commands_ = 0;  // waiting or running
  util::WorkerThread thread_;         // last, so that it ends first
};

}  // namespace statecache::remote
