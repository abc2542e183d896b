// The one thread that changes the tree and writes the index. Its methods are thread-safe.
//
// It works in rounds. A round takes in the lookups and releases that have been logged, evicts a step's worth,
// runs the commands that are queued, and writes all of their changes to the index as one batch, like
// LevelDB's group commit. Only then do the files that were freed go to the deleter, and the callers wake. A
// command takes microseconds and does no I/O, unless it opens or resets the index. Long work comes as many
// commands. Once the index is loaded, a lookup or a read waits for this thread only to drop a damaged file.
#pragma once

#include <future>
#include <thread>

#include "store/disk/disk_health.h"
#include "store/write/catalog.h"

namespace statecache::store {

class Committer {
 public:
  // As of the end of the last round.
  struct Summary {
    Totals totals;
    uint64_t manifests = 0;
    uint64_t generation = 0;
    uint64_t copies = 0;
    uint64_t unsynced_puts = 0;
    uint64_t unsynced_bytes = 0;
    uint64_t pins = 0;
    uint64_t pinned_bytes = 0;
    uint64_t pin_changes = 0;
    uint64_t retentions = 0;
  };
  enum class Sync : bool { No, Yes };

  // It borrows them all, and from now on nobody else may touch the catalog or write to the database.
  Committer(Catalog& catalog, Database& database, util::Event& wake, AccessLog& accesses, RefTracker& refs,
            FileDeleter& deleter, DiskHealth& health, SharedCounters& counters);
  // Runs a last round.
  ~Committer();

  // Runs the command in the next round, and gives its result after that. If the index can't be written, the
  // changes wait in memory.
  template <class Command>
  auto call(const Command& command) {
    std::packaged_task<decltype(command(catalog_))(Catalog&)> task(std::cref(command));
    (void)run(std::ref(task), Sync::No);
    return task.get_future().get();
  }
  // The same, but it also fails if the round's batch wasn't written, or with Sync::Yes, synced.
  Status commit(const std::function<Status(Catalog&)>& command, Sync sync);
  Status sync_index();

  // Opens the database, or opens it again after a failed write.
  Status open_index();
  // Starts an empty database at that path, for a rebuild.
  Status reset_index(const std::string& path);

  // For a change in the budget that may call for eviction.
  void wake() { wake_.signal(); }
  // Signalled while the evictor has moves for the Mover.
  util::Event& moves_due() { return moves_due_; }
  // Evicts one step's worth.
  Evictor::Outcome evict();
  // Removes an extent whose file failed a check. False if it is gone already.
  bool drop_damaged(const ExtentPtr& extent, const Error& cause);

  Summary summary() const { return summary_.get(); }

 private:
  struct Queued {
    std::function<void(Catalog&)> command;  // throws nothing
    Sync sync = Sync::No;
    std::promise<Status> written;
  };

  Status run(std::function<void(Catalog&)> command, Sync sync);
  // Returns whether more work is due.
  bool run_round();
  Status write_batch(Sync sync);

  Catalog& catalog_;
  Database& database_;
  util::Event& wake_;
  AccessLog& accesses_;
  RefTracker& refs_;
  FileDeleter& deleter_;
  DiskHealth& health_;
  SharedCounters& counters_;
  util::Guarded<std::vector<Queued>> queue_;
  util::Guarded<Summary> summary_;
  util::Event moves_due_;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace statecache::store
