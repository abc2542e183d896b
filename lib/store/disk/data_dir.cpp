#include "store/disk/data_dir.h"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <filesystem>
#include <random>

#include "store/disk/state_file.h"
#include "util/fail.h"
#include "util/log.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

namespace fs = std::filesystem;
using Locked = Result<std::unique_ptr<Volume>>;

uint64_t disk_bytes_at(const std::string& path) {
  struct stat status {};
  return ::lstat(path.c_str(), &status) == 0 ? util::disk_bytes_of(status.st_size) : 0;
}

VolumeId new_disk_id() {
  return std::random_device()() % (kMemoryVolumeBit - 1) + 1;
}

Locked lock_disk(const std::string& path, bool may_create) {
  std::error_code error;
  const fs::path absolute = plain_path(path);
  if (may_create && !fs::exists(absolute, error)) {
    fs::create_directories(absolute.parent_path(), error);
    if (error) {
      return util::file_error("create", absolute.parent_path(), error.value());
    }
    SC_TRY(util::make_directory(absolute));
    SC_TRY(util::sync_directory(absolute.parent_path()));
  }
  Locked volume = Volume::lock(absolute);
  if (!may_create && (volume ? !(*volume)->is_store() : volume.error().code == ErrorCode::Damaged)) {
    return util::invalid("there is no store in {}", util::quote(path));
  }
  if (const auto version = volume ? (*volume)->version() : volume.error();
      !version && (!volume || version.error().code != ErrorCode::Damaged)) {
    return version.error();
  }
  return volume;
}

// Whether the failure is the disk's, and not the operator's.
bool is_disk_failure(const Error& error) {
  return error.code == ErrorCode::Io || error.code == ErrorCode::NoSpace || error.code == ErrorCode::Damaged;
}

std::unique_ptr<Volume> leave_out(const std::string& path, const Error& cause) {
  log::error("going on without {}: {}", util::printable(path), cause.message);
  std::unique_ptr<Volume> volume = Volume::absent(plain_path(path), cause);
  volume->set_id(new_disk_id());
  return volume;
}

Error two_stores(const Volume& a, const Volume& b) {
  return util::invalid("{} and {} belong to different stores; to add a disk, give an empty directory",
                       util::quote(a.path()), util::quote(b.path()));
}

size_t directory_count(const VolumeLabel& label) {
  return std::ranges::count(label.disks, false, &VolumeLabel::Disk::is_lost) +
         (label.memory_dir.empty() ? 0 : 1);
}

// Without CURRENT, the rest is never mistaken for an index.
Status discard_index(const Volume& disk) {
  if (disk.has("index/CURRENT")) {
    SC_TRY(util::remove_file(disk.path_of("index/CURRENT")));
    SC_TRY(util::sync_directory(disk.path_of("index")));
    SC_TRY(util::list_directory(disk.path_of("index"), [&](std::string_view name) {
      (void)util::remove_file(disk.path_of("index/") + std::string(name));
    }));
  }
  return util::remove_file(disk.path_of(kSyncedSequenceFile));
}

std::string memory_path(const std::string& parent, uint64_t store_id) {
  return fs::path(parent) / fmt::format("statecache-{:016x}", store_id);
}

Status check_is_memory(const std::string& path) {
  struct statfs status {};
  if (::statfs(path.c_str(), &status) != 0) {
    return util::invalid("memory_dir: {}", util::file_error("examine", path, errno).message);
  }
  if (status.f_type != TMPFS_MAGIC) {
    return util::invalid("memory_dir is {}, expected a directory on a tmpfs", util::quote(path));
  }
  return {};
}

}  // namespace

std::string plain_path(const std::string& path) {
  std::error_code error;
  return (fs::absolute(path, error) / "").lexically_normal().parent_path();
}

Status DataDir::lock_disks(const Directories& directories, bool may_create) {
  if (directories.disks.size() == 1) {
    SC_ASSIGN(volumes_.emplace_back(), lock_disk(directories.disks.front(), may_create));
    return {};
  }
  // A stalled disk keeps its thread, and only that.
  std::vector<std::future<Locked>> openings;
  for (const std::string& path : directories.disks) {
    std::packaged_task<Locked()> opening([path, may_create] { return lock_disk(path, may_create); });
    openings.push_back(opening.get_future());
    std::thread(std::move(opening)).detach();
  }
  const auto deadline = std::chrono::steady_clock::now() + kMaxCallTime;
  Status first_failure;
  for (const std::string& path : directories.disks) {
    std::future<Locked>& opening = openings[volumes_.size()];
    Locked volume = opening.wait_until(deadline) == std::future_status::ready
                        ? opening.get()
                        : util::fail(ErrorCode::Io, "{} doesn't answer", util::printable(path));
    if (!volume && !(may_create && is_disk_failure(volume.error()))) {
      return volume.error();
    }
    if (!volume && first_failure) {
      first_failure = volume.error();
    }
    volumes_.push_back(volume ? *std::move(volume) : leave_out(path, volume.error()));
  }
  return std::ranges::any_of(volumes_, &Volume::is_usable) ? Status() : first_failure;
}

// Gives each disk its id, and finds the home.
Result<DataDir::Labels> DataDir::read_labels() {
  Labels labels;
  const Volume* latest = nullptr;  // the first with the latest label
  for (const std::unique_ptr<Volume>& disk : volumes_) {
    std::optional<VolumeLabel>& label = labels.emplace_back();
    if (!disk->is_usable() || !disk->has(kLabelFile)) {
      continue;
    }
    SC_ASSIGN(const VolumeLabel found, load_state<VolumeLabel>(disk->path_of(kLabelFile)));
    disk->set_id(found.store_id == 0 ? new_disk_id() : found.volume);
    if (found.store_id == 0) {
      is_index_stale_ = true;
      continue;
    }
    label = found;
    if (latest != nullptr && found.store_id != label_.store_id) {
      return two_stores(*latest, *disk);
    }
    if (latest == nullptr || found.epoch > label_.epoch) {
      label_ = found;
      latest = disk.get();
    }
    for (size_t other = 0; other + 1 < labels.size(); ++other) {
      if (labels[other] && labels[other]->volume == found.volume) {
        return util::invalid("{} is a copy of {}; give only one of them", util::quote(disk->path()),
                             util::quote(volumes_[other]->path()));
      }
    }
  }
  SC_TRY(check_unlabelled_disks(latest));
  if (const size_t place = place_of(label_.home); place < volumes_.size()) {
    home_ = volumes_[place].get();
    return labels;
  }
  // A disk that has missed a change of home has missed changes to the small files too.
  home_ =
      latest != nullptr ? &volume(latest->id()) : std::ranges::find_if(volumes_, &Volume::is_usable)->get();
  label_.home = home().id();
  ++label_.epoch;
  is_index_stale_ = true;
  return labels;
}

// Each is new, isn't mounted, or is a store that has only ever had that directory.
Status DataDir::check_unlabelled_disks(const Volume* labelled) {
  const Volume* store = labelled;
  for (std::unique_ptr<Volume>& disk : volumes_) {
    if (!disk->is_usable() || disk->has(kLabelFile)) {
      continue;
    }
    if (std::ranges::count(label_.disks, disk->path(), &VolumeLabel::Disk::path) > 0) {
      disk = leave_out(disk->path(), {ErrorCode::Io,
                                      "the store's files aren't there, so it may not be mounted; for a new "
                                      "disk, choose another directory, or start once without it"});
    } else if (volumes_.size() > 1 && !disk->has("index/CURRENT")) {
      disk->set_id(new_disk_id());
    } else if (store != nullptr) {
      return two_stores(*store, *disk);
    } else {
      store = disk.get();
    }
  }
  return {};
}

// A disk that the store went on without has missed evictions, so a rebuild must never find its files.
Status DataDir::empty_former_disks(Labels& labels) {
  for (size_t place = 0; place < labels.size(); ++place) {
    Volume& disk = *volumes_[place];
    const auto member = std::ranges::find(label_.disks, disk.id(), &VolumeLabel::Disk::volume);
    if (!labels[place] || &disk == &home() || (member != label_.disks.end() && !member->is_lost)) {
      continue;
    }
    log::warning("emptying {}, since the store has gone on without it", util::printable(disk.path()));
    std::error_code error;
    if (fs::remove_all(disk.path_of("blocks"), error); error) {
      return util::file_error("empty", disk.path(), error.value());
    }
    SC_TRY(util::sync_directory(disk.path()));
    disk.set_id(new_disk_id());
    labels[place].reset();
  }
  return {};
}

std::vector<VolumeLabel::Disk> DataDir::describe_disks() const {
  const bool is_alone = volumes_.size() == (has_memory() ? 2 : 1);
  std::vector<VolumeLabel::Disk> disks;
  for (const std::unique_ptr<Volume>& disk : volumes_) {
    const bool is_known = std::ranges::count(label_.disks, disk->path(), &VolumeLabel::Disk::path) > 0;
    if (!disk->is_memory() && (is_known || !disk->is_lost())) {
      disks.push_back({disk->id(), disk->is_lost(), is_alone || disk->is_draining() ? "" : disk->path()});
    }
  }
  return disks;
}

// The home comes first, or else a crash could leave it looking like another store.
Status DataDir::for_each_disk(const std::function<Status(const Volume& disk)>& step) {
  SC_TRY(step(home()));
  for (std::unique_ptr<Volume>& disk : volumes_) {
    const Status done = disk.get() == &home() || !disk->is_usable() ? Status() : step(*disk);
    if (!done && !is_disk_failure(done.error())) {
      return done;
    }
    if (!done) {
      disk = leave_out(disk->path(), done.error());
    }
  }
  return {};
}

Status DataDir::label_disks(Labels& labels, const std::string& memory_dir) {
  while (label_.store_id == 0) {
    std::random_device random;
    label_.store_id = uint64_t{random()} << 32U | random();
  }
  const auto write = [&](const Volume& disk) {
    std::optional<VolumeLabel>& old = labels[place_of(disk.id())];
    Status written = old == label_of(disk) ? Status() : write_label(disk);
    old = written ? label_of(disk) : old;
    // On a full disk, an old label will do while it names the same home.
    return old && old->home == label_.home ? Status() : written;
  };
  // A new disk is listed only once it has a label. Otherwise a crash could leave it looking unmounted.
  for (int pass = 0; pass < 2; ++pass) {
    std::vector<VolumeLabel::Disk> disks = describe_disks();
    std::erase_if(disks, [&](const VolumeLabel::Disk& disk) {
      return !disk.is_lost && disk.volume != label_.home && !labels[place_of(disk.volume)];
    });
    label_.epoch += disks != label_.disks || memory_dir != label_.memory_dir ? 1 : 0;
    label_.disks = std::move(disks);
    label_.memory_dir = memory_dir;
    SC_TRY(for_each_disk(write));
  }
  return {};
}

VolumeLabel DataDir::label_of(const Volume& volume) const {
  VolumeLabel label = label_;
  label.volume = volume.id();
  return label;
}

Status DataDir::write_label(const Volume& volume) const {
  return save_state(volume.path_of(kLabelFile), label_of(volume));
}

Status DataDir::add_memory(const std::string& parent, bool may_create) {
  const std::string path = memory_path(parent, label_.store_id);
  std::error_code error;
  if (!may_create && !fs::exists(path, error)) {
    return {};
  }
  SC_TRY(check_is_memory(parent));
  SC_TRY(util::make_private_directory(path));
  SC_ASSIGN(std::unique_ptr<Volume> memory, Volume::lock(path));
  SC_ASSIGN(const VolumeLabel found, load_state<VolumeLabel>(memory->path_of(kLabelFile)));
  memory->set_id(found.store_id == label_.store_id ? found.volume : new_disk_id() | kMemoryVolumeBit);
  if (may_create) {
    SC_TRY(memory->format());
    SC_TRY(write_label(*memory));
  }
  volumes_.push_back(std::move(memory));
  return {};
}

Result<std::unique_ptr<DataDir>> DataDir::open(const Directories& directories, bool has_memory) {
  SC_TRY(has_memory ? check_is_memory(directories.memory) : Status());
  std::unique_ptr<DataDir> dir(new DataDir);
  SC_TRY(dir->lock_disks(directories, true));
  SC_ASSIGN(Labels labels, dir->read_labels());
  const size_t count = directories.disks.size() + (has_memory ? 1 : 0);
  if (count < directory_count(dir->label_)) {
    log::warning("the store had {} directories and now has {}, so what the others held is dropped",
                 directory_count(dir->label_), count);
  }
  SC_TRY(dir->empty_former_disks(labels));
  const auto format = [&](const Volume& disk) -> Status {
    SC_TRY(disk.format());
    return &disk != &dir->home() || dir->is_index_stale_ ? discard_index(disk) : Status();
  };
  SC_TRY(dir->for_each_disk(format));
  std::error_code error;
  const std::string memory_dir = has_memory ? fs::canonical(directories.memory, error) : "";
  // What an earlier run left there would hold memory, and prompts, until the next reboot.
  if (const std::string old = memory_path(dir->label_.memory_dir, dir->label_.store_id);
      !dir->label_.memory_dir.empty() && dir->label_.memory_dir != memory_dir && fs::exists(old, error) &&
      util::make_private_directory(old) && Volume::lock(old)) {
    fs::remove_all(old, error);
  }
  SC_TRY(count > 1 || dir->home().has(kLabelFile) ? dir->label_disks(labels, memory_dir) : Status());
  SC_TRY(has_memory ? dir->add_memory(directories.memory, true) : Status());
  for (const std::unique_ptr<Volume>& volume : dir->volumes_) {
    if (count > 1) {
      volume->start_watching();
    }
  }
  return dir;
}

Result<std::unique_ptr<DataDir>> DataDir::open_existing(const Directories& directories, bool has_memory) {
  std::unique_ptr<DataDir> dir(new DataDir);
  SC_TRY(dir->lock_disks(directories, false));
  SC_TRY(dir->read_labels());
  if (const size_t count = directories.disks.size() + (has_memory ? 1 : 0);
      count < directory_count(dir->label_)) {
    return util::invalid(
        "the store has {} directories, counting any in memory, and the settings give {}; "
        "use the daemon's own settings",
        directory_count(dir->label_), count);
  }
  SC_TRY(has_memory ? dir->add_memory(directories.memory, false) : Status());
  return dir;
}

size_t DataDir::place_of(VolumeId id) const {
  return std::ranges::find(volumes_, id, &Volume::id) - volumes_.begin();
}

Status DataDir::move_home(Volume& disk) {
  VolumeLabel label = label_of(disk);
  label.home = disk.id();
  ++label.epoch;
  std::future<Status> labelled = disk.start([&disk, label] {
    const auto write = [&]() -> Status {
      SC_TRY(discard_index(disk));
      return save_state(disk.path_of(kLabelFile), label);
    };
    return disk.call(write, kMaxSyncTime);
  });
  SC_TRY(disk.await(labelled));
  label_ = label;
  home_ = &disk;
  send_labels();
  return {};
}

void DataDir::update_labels() {
  if (std::vector<VolumeLabel::Disk> disks = describe_disks(); disks != label_.disks) {
    label_.disks = std::move(disks);
    ++label_.epoch;
    send_labels();
  }
}

void DataDir::send_labels() const {
  for (const std::unique_ptr<Volume>& volume : volumes_) {
    if (!volume->is_memory() && volume->is_usable()) {
      volume->start([&disk = *volume, own = label_of(*volume)] {
        // What shows at the path of an unmounted disk is another file system.
        const auto write = [&] {
          return disk.has(kLabelFile) ? save_state(disk.path_of(kLabelFile), own) : Status();
        };
        return disk.call(write, kMaxSyncTime);
      });
    }
  }
}

Status DataDir::restore_memory() {
  Volume& memory = *volumes_.back();
  SC_TRY(util::make_private_directory(memory.path()));
  SC_TRY(write_label(memory));
  memory.note_found();
  return memory.format();
}

uint64_t DataDir::measure_overhead_bytes() const {
  uint64_t bytes = 0;
  const Volume& disk = home();
  for (const std::string& directory : {disk.path(), index_path(), manifests_path(), path_of("blocks")}) {
    // A directory that can't be listed just now counts as empty until the next measurement.
    (void)disk.call([&] {
      return util::list_directory(directory, [&](std::string_view name) {
        bytes += disk_bytes_at(directory + "/" + std::string(name));
      });
    });
  }
  return bytes;
}

}  // namespace statecache::store
