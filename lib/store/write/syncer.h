// Brings puts to the disk in order: their files, those files' directories, then the index's watermark. It
// does so on its own thread and on each disk's, each sync interval and when asked. Thread-safe.
#pragma once

#include "store/write/committer.h"

namespace statecache::store {

// A put that finds more than this unsynced waits for a sync first.
constexpr uint64_t kMaxUnsyncedBytes = uint64_t{2} << 30;

// A best-effort copy of the last synced sequence number, used at start-up to detect lost index writes. A
// stale copy only weakens that check.
Result<uint64_t> read_synced_sequence(const DataDir& dir);

class Syncer {
 public:
  // It borrows them all.
  Syncer(const DataDir& dir, const SharedSettings& settings, Committer& committer, DiskHealth& health)
      : dir_(dir), settings_(settings), committer_(committer), health_(health) {}

  // Begins to sync by itself. Call it again when the interval has changed.
  void start();

  // Returns once every put so far would survive power loss. A put whose files can't be synced is removed.
  Status sync_puts();
  // The same, and the index is synced even if no put is waiting.
  Status sync_all();

 private:
  struct Unsynced;

  Status sync_and_note_failure();
  Status sync_now();
  Status sync_files(const Unsynced& unsynced);
  void write_synced_sequence(uint64_t sequence) const;

  const DataDir& dir_;
  const SharedSettings& settings_;
  Committer& committer_;
  DiskHealth& health_;
  util::WorkerThread thread_;  // last, so that it ends first
};

}  // namespace statecache::store
