#include "store/admin/disk_keeper.h"

#include <algorithm>

#include "store/disk/state_file.h"
#include "util/fail.h"
#include "util/log.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// An index that takes no writes for this many rounds moves to another disk.
constexpr uint32_t kMaxUnwritableRounds = 6;

// What another disk should have. Its job may outlast the DiskKeeper.
struct SmallFiles {
  std::set<std::string> manifest_names;
  std::vector<Manifest> manifests;  // those that could be read
  std::optional<std::pair<Clears, std::vector<PinRecord>>> lists;
  std::shared_ptr<const std::string> tier;

  Status write_to(const Volume& disk) const {
    const auto call = [&](const auto& function) { return disk.call(function, kMaxSyncTime); };
    const std::string folder = disk.path_of("manifests");
    std::set<std::string> present;
    SC_TRY(call(
        [&] { return util::list_directory(folder, [&](std::string_view name) { present.emplace(name); }); }));
    for (const Manifest& manifest : manifests) {
      if (const std::string name = to_hex(manifest.id()) + ".json"; !present.contains(name)) {
        SC_TRY(call([&] {
          return util::replace_small_file(fmt::format("{}/{}", folder, name), manifest.to_json());
        }));
      }
    }
    if (!lists) {
      return {};
    }
    for (const std::string& name : present) {
      if (!manifest_names.contains(name)) {
        SC_TRY(call([&] { return util::remove_file(fmt::format("{}/{}", folder, name)); }));
      }
    }
    if (tier) {
      SC_TRY(call([&] { return util::replace_small_file(disk.path_of(kTierFile), *tier); }));
    }
    SC_TRY(call([&] { return save_if_changed(disk.path_of(kClearsFile), lists->first); }));
    return call([&] { return save_if_changed(disk.path_of(kPinsFile), lists->second); });
  }

  template <class Record>
  static Status save_if_changed(const std::string& path, const Record& record) {
    const auto saved = read_state(path);
    return saved && *saved == encode_record(record) ? Status() : save_state(path, record);
  }
};

}  // namespace

void DiskKeeper::watch() {
  for (const std::unique_ptr<Volume>& volume : dir_.volumes()) {
    volume->watch();
  }
}

bool DiskKeeper::run_round() {
  if (!dir_.has_several()) {
    return false;
  }
  bool has_moved = false;
  if (Volume* disk = better_home()) {
    const Status moved = move_home(*disk);
    has_moved = moved.has_value();
    if (!moved) {
      disk->note_failed_write(moved.error());
    }
  }
  for (const std::unique_ptr<Volume>& volume : dir_.volumes()) {
    if (volume->is_lost() && emptied_.insert(volume->id()).second) {
      drop_files_of(*volume);
    }
    if (volume->is_lost() && volume->is_memory() && dir_.restore_memory()) {
      emptied_.erase(volume->id());
    }
  }
  dir_.update_labels();
  deleter_.retry_missed();
  update_copies();
  return has_moved;
}

void DiskKeeper::drop_files_of(const Volume& volume) {
  uint64_t files = 0;
  for (size_t shard = 0; shard < ExtentMap::kShards; ++shard) {
    std::vector<ExtentPtr> extents = map_.extents_in(shard);
    std::erase_if(extents, [&](const ExtentPtr& extent) { return extent->volume != volume.id(); });
    if (extents.empty()) {
      continue;
    }
    files += extents.size();
    committer_.call([&](Catalog& catalog) {
      for (const ExtentPtr& extent : extents) {
        if (!extent->refs.is_removed()) {
          catalog.tree().remove(*extent, StopReason::Damaged);
        }
      }
    });
  }
  if (files > 0) {
    counters_.add(&Counters::damaged_files, files);
    log::warning("dropped the {} block files of {}", files, util::printable(volume.path()));
  }
}

// Null if the home may stay, or no other disk would do.
Volume* DiskKeeper::better_home() {
  unwritable_rounds_ = database_.writable() ? 0 : unwritable_rounds_ + 1;
  if (!dir_.home().is_lost() && !dir_.home().is_draining() && unwritable_rounds_ < kMaxUnwritableRounds) {
    return nullptr;
  }
  Volume* roomiest = nullptr;
  uint64_t most_free_bytes = dir_.home().takes_files() ? dir_.home().space().free_bytes : 0;
  for (const std::unique_ptr<Volume>& disk : dir_.volumes()) {
    if (disk.get() != &dir_.home() && !disk->is_memory() && disk->takes_files()) {
      if (const uint64_t free_bytes = disk->space().free_bytes; free_bytes >= most_free_bytes) {
        roomiest = disk.get();
        most_free_bytes = free_bytes;
      }
    }
  }
  return roomiest;
}

Status DiskKeeper::move_home(Volume& disk) {
  std::future<Status> copied = start_copying(disk, false);
  SC_TRY(disk.await(copied));
  const std::string old_path = dir_.home().path();
  copies_[dir_.place_of(dir_.home().id())] = {};
  SC_TRY(dir_.move_home(disk));
  log::warning("the index moves from {} to {}", util::printable(old_path), util::printable(disk.path()));
  unwritable_rounds_ = 0;
  // What changed since the copy went to the old home.
  start_copying(disk, true);
  (void)remover_.save_clears();
  (void)tier_file_.save_again();
  pins_.note_file_lost();
  return {};
}

std::future<Status> DiskKeeper::start_copying(const Volume& disk, bool only_manifests) {
  SmallFiles files;
  for (const Digest& id : manifests_.ids()) {
    files.manifest_names.insert(to_hex(id) + ".json");
    // A home that has failed would make it forget those that it has yet to read.
    const auto manifest = dir_.home().is_usable() ? manifests_.find_readable(id) : manifests_.find_cached(id);
    if (manifest) {
      files.manifests.push_back(*manifest);
    }
  }
  if (!only_manifests) {
    files.tier = tier_file_.latest().content;
    files.lists = committer_.call(
        [](Catalog& catalog) { return std::pair(catalog.clears(), catalog.pins().records()); });
  }
  return disk.start([&disk, files = std::move(files)] {
    Status written = files.write_to(disk);
    if (!written) {
      disk.note_failed_write(written.error());
    }
    return written;
  });
}

void DiskKeeper::update_copies() {
  const Committer::Summary summary = committer_.summary();
  const Version version{manifests_.changes(), summary.generation, summary.pin_changes,
                        tier_file_.latest().changes};
  for (size_t place = 0; place < copies_.size(); ++place) {
    const Volume& disk = *dir_.volumes()[place];
    Copies& copies = copies_[place];
    if (copies.job.valid() && copies.job.wait_for(std::chrono::seconds(0)) == std::future_status::ready &&
        !copies.job.get()) {
      copies.version.reset();
    }
    if (!copies.job.valid() && copies.version != version && &disk != &dir_.home() && !disk.is_memory() &&
        disk.is_usable()) {
      copies = {version, start_copying(disk, false)};
    }
  }
}

void DiskKeeper::copy_now() {
  if (dir_.has_several()) {
    dir_.update_labels();
  }
  // The first pass may only wait for older copies.
  for (int pass = 0; pass < 2 && dir_.has_several(); ++pass) {
    update_copies();
    for (size_t place = 0; place < copies_.size(); ++place) {
      if (Copies& copies = copies_[place]; copies.job.valid() && !dir_.volumes()[place]->await(copies.job)) {
        copies.version.reset();
      }
    }
  }
}

Result<std::string> DiskKeeper::set_draining(const std::string& path, bool is_draining) {
  Volume* named = nullptr;
  bool has_other = false;
  for (const std::unique_ptr<Volume>& disk : dir_.volumes()) {
    if (!disk->is_memory() && disk->path() == plain_path(path)) {
      named = disk.get();
    } else {
      has_other |= !disk->is_memory() && disk->takes_files();
    }
  }
  if (named == nullptr) {
    return util::invalid("{} is none of the store's disks; `status` lists them", util::quote(path));
  }
  if (is_draining && !has_other) {
    return util::fail(ErrorCode::Refused, "no other disk could take the files of {}", util::quote(path));
  }
  named->set_draining(is_draining);
  return named->path();
}

}  // namespace statecache::store
