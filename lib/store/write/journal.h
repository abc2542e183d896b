// The puts whose files may not have reached the disk yet. For one thread, the committer's.
//
// Each put gets a sequence number and a record in the index, in the same batch as its extents. The syncer
// later moves the watermark past it. After a crash, only the files of puts beyond the watermark need
// checking.
#pragma once

#include <deque>

#include "store/index/index_batch.h"

namespace statecache::store {

class Journal {
 public:
  struct UnsyncedPut {
    JournalRecord record;
    uint64_t bytes = 0;
  };

  explicit Journal(IndexBatch& batch) : batch_(batch) {}

  void start_at(uint64_t watermark) { watermark_ = last_sequence_ = watermark; }

  void add(std::vector<ExtentId> extents, uint64_t bytes) {
    JournalRecord record{last_sequence_ + 1, std::move(extents)};
    batch_.add_journal(record);
    restore(std::move(record), bytes);
  }
  // For a record that the index has already.
  void restore(JournalRecord record, uint64_t bytes) {
    last_sequence_ = record.sequence;
    unsynced_bytes_ += bytes;
    unsynced_.push_back({std::move(record), bytes});
  }

  // False while the index is being rebuilt, since a watermark also says that the index is whole.
  bool record_watermark(uint64_t sequence) {
    if (!is_rebuilding_) {
      batch_.set_watermark(watermark_, sequence);
    }
    return !is_rebuilding_;
  }
  // Once that watermark is on the disk.
  void forget_up_to(uint64_t sequence) {
    watermark_ = sequence;
    for (; !unsynced_.empty() && unsynced_.front().record.sequence <= sequence; unsynced_.pop_front()) {
      unsynced_bytes_ -= unsynced_.front().bytes;
    }
  }

  void begin_rebuild() { is_rebuilding_ = true; }
  void end_rebuild() {
    is_rebuilding_ = false;
    record_watermark(watermark_);
  }

  const std::deque<UnsyncedPut>& unsynced() const { return unsynced_; }
  uint64_t unsynced_bytes() const { return unsynced_bytes_; }

 private:
  IndexBatch& batch_;
  std::deque<UnsyncedPut> unsynced_;
  uint64_t unsynced_bytes_ = 0;
  uint64_t watermark_ = 0;
  uint64_t last_sequence_ = 0;
  bool is_rebuilding_ = false;
};

}  // namespace statecache::store
