#include "store/write/syncer.h"

#include <fcntl.h>

#include <set>

#include "store/disk/state_file.h"
#include "util/scheduling.h"

namespace statecache::store {
namespace {

using util::File;

// Each fsync waits for the device. Beyond this many, syncing the whole file system is quicker.
constexpr size_t kMaxSeparateSyncs = 512;

// Without the extents that have been removed since.
std::vector<JournalRecord> unsynced_puts(Catalog& catalog) {
  std::vector<JournalRecord> puts;
  for (const Journal::UnsyncedPut& put : catalog.journal().unsynced()) {
    std::erase_if(puts.emplace_back(put.record).extents,
                  [&](const ExtentId& id) { return catalog.tree().find(id) == nullptr; });
  }
  return puts;
}

}  // namespace

Result<uint64_t> read_synced_sequence(const DataDir& dir) {
  return load_state<uint64_t>(dir.path_of(kSyncedSequenceFile));
}

void Syncer::write_synced_sequence(uint64_t sequence) const {
  const std::string path = dir_.path_of(kSyncedSequenceFile);
  if (const auto file = File::open(path, O_WRONLY | O_CREAT)) {
    (void)file->write_at(0, seal_state(path, encode_record(sequence)));
  }
}

void Syncer::start() {
  thread_.repeat([this] { return settings_.get()->sync_interval; },
                 [this] { (void)sync_and_note_failure(); });
}

Status Syncer::sync_puts() {
  return thread_.call([this] { return sync_and_note_failure(); });
}

Status Syncer::sync_all() {
  SC_TRY(sync_puts());
  return committer_.sync_index();
}

Status Syncer::sync_and_note_failure() {
  Status synced = committer_.summary().unsynced_puts == 0 ? Status() : sync_now();
  if (!synced && synced.error().code != ErrorCode::Busy) {
    health_.note_failure(synced.error());
  }
  return synced;
}

Status Syncer::sync_now() {
  util::yield_to_short_work();
  const std::vector<JournalRecord> puts = committer_.call(&unsynced_puts);
  SC_TRY(sync_files(puts));
  const uint64_t watermark = puts.back().sequence;
  const auto record_watermark = [&](Catalog& catalog) {
    return catalog.journal().record_watermark(watermark)
               ? Status()
               : Error{ErrorCode::Busy, "the index is being rebuilt"};
  };
  SC_TRY(committer_.commit(record_watermark, Committer::Sync::Yes));
  write_synced_sequence(watermark);
  committer_.call([&](Catalog& catalog) { catalog.journal().forget_up_to(watermark); });
  return {};
}

Status Syncer::sync_files(const std::vector<JournalRecord>& puts) {
  size_t files = 0;
  for (const JournalRecord& put : puts) {
    files += put.extents.size();
  }
  // If that fails, the files' own syncs tell which are lost.
  if (files > kMaxSeparateSyncs && dir_.sync_file_system()) {
    return {};
  }
  std::set<uint32_t> shards;
  // With all of the writes under way first, the file system can commit them together.
  for (const JournalRecord& put : puts) {
    for (const ExtentId& extent : put.extents) {
      shards.insert(DataDir::shard_of(extent.file_id));
      if (const auto file = File::open(dir_.block_path(extent.file_id), O_RDONLY)) {
        ::sync_file_range(file->fd.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
      }
    }
  }
  for (const JournalRecord& put : puts) {
    for (const ExtentId& extent : put.extents) {
      const auto file = File::open(dir_.block_path(extent.file_id), O_RDONLY);
      if (!file && file.error().code == ErrorCode::Damaged) {
        continue;  // evicted meanwhile
      }
      if (!file) {
        return file.error();
      }
      // After a failed fsync the kernel forgets the pages that it couldn't write, and a second one succeeds.
      if (Status synced = file->sync(); !synced) {
        committer_.call([&](Catalog& catalog) { catalog.remove_put(put, StopReason::Damaged); });
        return synced;
      }
    }
  }
  for (const uint32_t shard : shards) {
    SC_TRY(util::sync_directory(dir_.shard_path(shard)));
  }
  return {};
}

}  // namespace statecache::store
