// The prefix tree on disk. Changes are staged in memory and written by flush(), so that the tree's
// lock is never held across a write, and a full disk only postpones them. Thread-safe.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "store/database.h"
#include "store/records.h"

namespace statecache::store {

// A node's record and those of its attachments.
using EntryGroup = std::vector<EntryRecord>;

class Index {
 public:
  Index(std::string path, uint64_t write_buffer_bytes) : database_(std::move(path), write_buffer_bytes) {}

  Database& database() { return database_; }
  // Forgets everything, staged changes too.
  Status reset();

  // Staging is for the holder of the tree's lock, which then seals: what was staged between two seals
  // reaches the disk whole or not at all.
  void stage_entry(const EntryRecord& record);
  void stage_run(const Digest& node, const Run& run);
  void stage_removal(const EntryRef& entry);
  void stage_journal(const JournalRecord& record);
  // Puts up to `sequence` are on the disk, so their journal records go.
  void stage_watermark(uint64_t previous, uint64_t sequence);
  // Returns whether there was anything to seal.
  bool seal();

  // Writes what is sealed. After a failure it stays staged.
  Status flush(bool sync);
  // Opens the database again after a failed write.
  Status reopen();

  // A node's tokens, staged or written. For the holder of the tree's lock.
  Result<Run> run(const Digest& node) const;

  // These see only what is written.
  // Nothing if the index was never completed: it is new, or a rebuild was cut short.
  Result<std::optional<uint64_t>> watermark() const;
  Result<std::vector<JournalRecord>> journal_after(uint64_t sequence) const;
  Result<EntryGroup> group(const Digest& node) const;
  // Up to `count` groups whose nodes follow `after`, in order.
  Result<std::vector<EntryGroup>> groups_after(const std::optional<Digest>& after, size_t count) const;

 private:
  Result<std::vector<EntryGroup>> scan_groups(const std::string& begin, const std::string& end,
                                              size_t count) const;

  Database database_;
  Changes unsealed_;
  std::mutex flush_mutex_;
  mutable std::mutex mutex_;  // guards the two below
  Changes sealed_;
  Changes writing_;
};

// Reads an index's groups in order, a page at a time. It borrows the index. For one thread at a time.
class GroupPages {
 public:
  static constexpr size_t kPageGroups = 256;

  explicit GroupPages(const Index& index, std::optional<Digest> after = {}) : index_(index), after_(after) {}

  // Empty at the end.
  Result<std::vector<EntryGroup>> next();

 private:
  const Index& index_;
  std::optional<Digest> after_;
};

}  // namespace statecache::store
