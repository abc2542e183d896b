#include "store/syncer.h"

#include <fcntl.h>

#include <set>

#include "store/state_file.h"

namespace statecache::store {

namespace {

// Each fsync waits for the device. Beyond this many, syncing the whole file system is quicker.
constexpr size_t kMaxSeparateSyncs = 512;

}  // namespace

void remove_put(PrefixTree& tree, const JournalRecord& put, StopReason reason) {
  for (auto ref = put.entries.rbegin(); ref != put.entries.rend(); ++ref) {
    if (Entry* entry = tree.find(*ref)) {
      tree.remove(*entry, reason);
    }
  }
}

Result<uint64_t> Syncer::read_witness() const {
  return load_state<uint64_t>(core_.dir.path_of(kWitnessFile));
}

// It needn't be synced, nor even succeed: a witness that lags or is torn only proves less.
void Syncer::write_witness(uint64_t watermark) const {
  const std::string path = core_.dir.path_of(kWitnessFile);
  if (const auto file = File::open(path, O_WRONLY | O_CREAT)) {
    (void)file->write_at(0, seal_state(path, encode_record(watermark)));
  }
}

void Syncer::start_at(uint64_t watermark) {
  watermark_ = last_sequence_ = watermark;
}

void Syncer::add(JournalRecord put, uint64_t bytes) {
  if (put.sequence == 0) {
    put.sequence = last_sequence_ + 1;
    core_.index.stage_journal(put);
  }
  last_sequence_ = put.sequence;
  unsynced_bytes_ += bytes;
  pending_.push_back({std::move(put), bytes});
}

std::unique_lock<std::mutex> Syncer::begin_rebuild() {
  std::unique_lock lock(sync_mutex_);
  rebuilding_ = true;
  return lock;
}

void Syncer::end_rebuild() {
  core_.index.stage_watermark(watermark_, watermark_);
  rebuilding_ = false;
}

Status Syncer::sync(bool always) {
  const std::lock_guard lock(sync_mutex_);
  if (rebuilding_) {
    return Error{ErrorCode::Io, "the index is waiting to be rebuilt"};
  }
  Status synced = sync_locked(always);
  if (!synced && synced.error().code != ErrorCode::Busy) {
    note_write_failure(core_, synced.error());
  }
  return synced;
}

Status Syncer::sync_locked(bool always) {
  std::vector<JournalRecord> puts;
  {
    const TreeLock lock(core_);
    for (const Pending& pending : pending_) {
      puts.push_back(pending.put);
    }
  }
  if (puts.empty()) {
    return always ? core_.index.flush(true) : Status();
  }
  SC_TRY(sync_files(puts));
  const uint64_t watermark = puts.back().sequence;
  {
    const TreeLock lock(core_);
    core_.index.stage_watermark(watermark_, watermark);
  }
  SC_TRY(core_.index.flush(true));
  write_witness(watermark);
  const TreeLock lock(core_);
  watermark_ = watermark;
  for (; !pending_.empty() && pending_.front().put.sequence <= watermark; pending_.pop_front()) {
    unsynced_bytes_ -= pending_.front().bytes;
  }
  return {};
}

Status Syncer::sync_files(const std::vector<JournalRecord>& puts) {
  size_t files = 0;
  for (const JournalRecord& put : puts) {
    files += put.entries.size();
  }
  // If that fails, the files' own syncs tell which are lost.
  if (files > kMaxSeparateSyncs && core_.dir.sync_file_system()) {
    return {};
  }
  std::set<uint32_t> shards;
  // With all of the writes under way first, the file system can commit them together.
  for (const JournalRecord& put : puts) {
    for (const EntryRef& entry : put.entries) {
      shards.insert(DataDir::shard_of(entry.file_id));
      if (const auto file = File::open(core_.dir.block_path(entry.file_id), O_RDONLY)) {
        ::sync_file_range(file->fd.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
      }
    }
  }
  for (const JournalRecord& put : puts) {
    for (const EntryRef& entry : put.entries) {
      const auto file = File::open(core_.dir.block_path(entry.file_id), O_RDONLY);
      if (!file && file.error().code == ErrorCode::Damaged) {
        continue;  // evicted meanwhile
      }
      SC_TRY(file ? Status() : file.error());
      // After a failed fsync the kernel forgets the pages that it couldn't write, and a second one succeeds.
      if (Status synced = file->sync(); !synced) {
        const TreeLock lock(core_);
        remove_put(core_.tree, put, StopReason::Damaged);
        return synced;
      }
    }
  }
  for (const uint32_t shard : shards) {
    SC_TRY(sync_directory(core_.dir.shard_path(shard)));
  }
  return {};
}

}  // namespace statecache::store
