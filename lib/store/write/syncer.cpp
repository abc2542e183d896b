#include "store/write/syncer.h"

#include <fcntl.h>

#include <map>
#include <set>

#include "store/disk/state_file.h"
#include "store/disk/volume_file.h"
#include "util/log.h"
#include "util/scheduling.h"

namespace statecache::store {
namespace {

using util::File;

// Each fsync waits for the device. Beyond this many, syncing the whole file system is quicker.
constexpr size_t kMaxSeparateSyncs = 512;

struct UnsyncedFile {
  uint64_t id = 0;
  size_t put = 0;  // its place among the unsynced ones
};

// One disk's part of a sync. Its job may outlast the sync.
struct DiskSync {
  std::vector<UnsyncedFile> files;
  std::optional<size_t> lost_put;  // set by the job

  Status run(const Volume& disk) {
    util::yield_to_short_work();
    // If that fails, the files' own syncs tell which are lost.
    if (files.size() > kMaxSeparateSyncs && disk.sync_file_system()) {
      return {};
    }
    std::set<uint32_t> shards;
    // With all of the writes under way first, the file system can commit them together.
    for (const UnsyncedFile& unsynced : files) {
      shards.insert(Volume::shard_of(unsynced.id));
      if (const auto file = VolumeFile::open(disk, unsynced.id)) {
        file->start_write_back();
      }
    }
    for (const UnsyncedFile& unsynced : files) {
      const auto file = VolumeFile::open(disk, unsynced.id);
      if (!file && file.error().code == ErrorCode::Damaged) {
        continue;  // evicted or moved meanwhile
      }
      if (!file) {
        return file.error();
      }
      // After a failed fsync the kernel forgets the pages that it couldn't write, and a second one succeeds.
      if (Status synced = file->sync(); !synced) {
        lost_put = unsynced.put;
        return synced;
      }
    }
    for (const uint32_t shard : shards) {
      SC_TRY(disk.sync_shard(shard));
    }
    return {};
  }
};

}  // namespace

// Without the extents that have been removed since.
struct Syncer::Unsynced {
  explicit Unsynced(Catalog& catalog) {
    for (const Journal::UnsyncedPut& put : catalog.journal().unsynced()) {
      for (const ExtentId& id : put.record.extents) {
        if (const Extent* extent = catalog.tree().find(id)) {
          files[extent->volume].push_back({id.file_id, puts.size()});
        }
      }
      puts.push_back(put.record);
    }
  }

  std::vector<JournalRecord> puts;
  std::map<VolumeId, std::vector<UnsyncedFile>> files;
};

Result<uint64_t> read_synced_sequence(const DataDir& dir) {
  return load_state<uint64_t>(dir.path_of(kSyncedSequenceFile));
}

void Syncer::write_synced_sequence(uint64_t sequence) const {
  const std::string path = dir_.path_of(kSyncedSequenceFile);
  (void)dir_.home().call([&]() -> Status {
    SC_ASSIGN(const File file, File::open(path, O_WRONLY | O_CREAT));
    return file.write_at(0, seal_state(path, encode_record(sequence)));
  });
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
  const Unsynced unsynced = committer_.call([](Catalog& catalog) { return Unsynced(catalog); });
  SC_TRY(sync_files(unsynced));
  const uint64_t watermark = unsynced.puts.back().sequence;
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

// One of several disks that fails loses its unsynced puts, and holds up no other.
Status Syncer::sync_files(const Unsynced& unsynced) {
  std::map<VolumeId, std::pair<std::shared_ptr<DiskSync>, std::future<Status>>> jobs;
  for (const auto& [id, files] : unsynced.files) {
    const auto sync = std::make_shared<DiskSync>(DiskSync{files});
    const Volume& disk = dir_.volume(id);
    jobs[id] = {sync, disk.start([sync, &disk] { return sync->run(disk); })};
  }
  Status result;
  for (auto& [id, job] : jobs) {
    const Volume& disk = dir_.volume(id);
    const Status synced = disk.await(job.second);
    if (synced) {
      continue;
    }
    std::set<size_t> lost;
    if (dir_.has_several() && (synced.error().code != ErrorCode::Busy || !disk.is_usable())) {
      disk.note_failed_write(synced.error());
      std::ranges::transform(unsynced.files.at(id), std::inserter(lost, lost.end()), &UnsyncedFile::put);
      log::warning("dropped {} puts that hadn't reached their disk: {}", lost.size(), synced.error().message);
    } else {
      result = synced;
      if (const std::optional<size_t> put = dir_.has_several() ? std::nullopt : job.first->lost_put) {
        lost.insert(*put);
      }
    }
    committer_.call([&](Catalog& catalog) {
      for (const size_t put : lost) {
        catalog.remove_put(unsynced.puts[put], StopReason::Damaged);
      }
    });
  }
  return result;
}

}  // namespace statecache::store
