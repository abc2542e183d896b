#include "store/disk/volume.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>

#include "util/fail.h"
#include "util/log.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

constexpr std::chrono::milliseconds kAwaitInterval{100};
constexpr std::string_view kFormatPrefix = "statecache store ";

std::optional<uint32_t> parse_version(std::string_view content) {
  uint32_t version = 0;
  if (!content.starts_with(kFormatPrefix) ||
      std::from_chars(content.begin() + kFormatPrefix.size(), content.end(), version).ec != std::errc() ||
      version == 0) {
    return std::nullopt;
  }
  return version;
}

}  // namespace

Result<std::unique_ptr<Volume>> Volume::lock(const std::string& path) {
  SC_ASSIGN(util::File directory, util::File::open(path, O_RDONLY | O_DIRECTORY));
  // Locking the directory itself needs no write, so it works on a full disk and on a newer store.
  if (::flock(directory.fd.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) {
      return util::fail(ErrorCode::Busy, "the data directory {} is in use by another statecached",
                        util::quote(directory.path));
    }
    return util::file_error("lock", directory.path, errno);
  }
  struct stat status {};
  ::fstat(directory.fd.get(), &status);
  std::unique_ptr<Volume> volume(new Volume(std::move(directory)));
  volume->device_ = status.st_dev;
  return volume;
}

std::unique_ptr<Volume> Volume::absent(std::string path, const Error& cause) {
  std::unique_ptr<Volume> volume(new Volume({{}, std::move(path)}));
  volume->is_gone_ = true;
  volume->failed_probes_ = kMaxFailedProbes;
  volume->failure_.exchange(cause.message);
  return volume;
}

Status Volume::format() const {
  const auto found = version();
  if (!found && found.error().code != ErrorCode::Damaged) {
    return found.error();
  }
  if (!found || *found < kFormatVersion) {
    SC_TRY(found ? raise_version() : write_version());
  }
  return create_layout();
}

bool Volume::has(std::string_view name) const {
  return ::access(path_of(name).c_str(), F_OK) == 0;
}

bool Volume::has_layout() const {
  return has("manifests") && ::access(shard_path(0).c_str(), F_OK) == 0 &&
         ::access(shard_path(kShards - 1).c_str(), F_OK) == 0 &&
         ::access(shard_path(kShards).c_str(), F_OK) != 0;
}

Result<uint32_t> Volume::version() const {
  SC_ASSIGN(const auto content, util::read_small_file(path_of(kFormatFile), 4096));
  const auto version = parse_version(content.value_or(""));
  if (!version) {
    return util::fail(ErrorCode::Damaged, "{} is missing, or names no store version",
                      util::printable(path_of(kFormatFile)));
  }
  if (*version > kFormatVersion) {
    return util::fail(
        ErrorCode::VersionMismatch,
        "the store in {} has format version {}, newer than the {} that this statecached reads; upgrade it",
        util::quote(path()), *version, kFormatVersion);
  }
  return *version;
}

// It comes before anything that an older daemon would take for damage. One digit changes, in place, so that
// it works on a full disk too.
Status Volume::raise_version() const {
  log::info("upgrading the store to format version {}, which earlier releases can't open", kFormatVersion);
  SC_ASSIGN(const util::File file, util::File::open(path_of(kFormatFile), O_WRONLY));
  SC_TRY(file.write_at(0, fmt::format("{}{}\n", kFormatPrefix, kFormatVersion)));
  return file.sync();
}

// Opening deletes files that it doesn't know, so it must never adopt someone else's directories.
Status Volume::write_version() const {
  if (has_layout()) {
    log::warning("restoring {}, which is missing or damaged", util::printable(path_of(kFormatFile)));
  } else {
    for (const std::string_view name : {std::string_view("blocks"), {"index"}, {"manifests"}, kFormatFile}) {
      if (has(name)) {
        return util::invalid("{} holds '{}', and isn't a store; choose an empty directory",
                             util::quote(path()), name);
      }
    }
  }
  return util::replace_small_file(path_of(kFormatFile), fmt::format("{}{}\n", kFormatPrefix, kFormatVersion));
}

Status Volume::create_layout() const {
  const auto create = [&]() -> Status {
    // What shows at the path of an unmounted disk is another file system.
    if (is_watched_ && !has(kLabelFile)) {
      return util::fail(ErrorCode::Io, "{} is missing", util::printable(path_of(kLabelFile)));
    }
    for (const std::string_view name : {"index", "manifests", "blocks"}) {
      SC_TRY(util::make_directory(path_of(name)));
    }
    for (uint32_t shard = 0; shard < kShards; ++shard) {
      SC_TRY(util::make_directory(shard_path(shard)));
    }
    SC_TRY(util::sync_directory(path_of("blocks")));
    // A kill may have come between a manifest's rename and its sync.
    SC_TRY(util::sync_directory(path_of("manifests")));
    return directory_.sync();
  };
  return call(create, kMaxSyncTime);
}

uint32_t Volume::shard_of(uint64_t file_id) {
  // Ids are nanoseconds, consecutive within a put. This keeps a put in one or two directories, so that
  // syncing it is cheap.
  return (file_id >> 20U) % kShards;
}

std::string Volume::shard_path(uint32_t shard) const {
  return fmt::format("{}/blocks/{:02x}", path(), shard);
}

std::string Volume::block_path(uint64_t file_id) const {
  return fmt::format("{}/{:016x}", shard_path(shard_of(file_id)), file_id);
}

Result<std::vector<uint64_t>> Volume::list_blocks() const {
  std::vector<uint64_t> file_ids;
  for (uint32_t shard = 0; shard < kShards; ++shard) {
    const auto add = [&](std::string_view name) {
      uint64_t file_id = 0;
      if (name.size() == 16 && std::from_chars(name.begin(), name.end(), file_id, 16).ptr == name.end() &&
          shard_of(file_id) == shard) {
        file_ids.push_back(file_id);
      }
    };
    SC_TRY(call([&] { return util::list_directory(shard_path(shard), add); }, kMaxSyncTime));
  }
  std::ranges::sort(file_ids);
  return file_ids;
}

Status Volume::sync_shard(uint32_t shard) const {
  return call([&] { return util::sync_directory(shard_path(shard)); }, kMaxSyncTime);
}

Status Volume::sync_file_system() const {
  const auto sync = [&] {
    return ::syncfs(directory_.fd.get()) == 0 ? Status() : util::file_error("sync", path(), errno);
  };
  return call(sync, kMaxSyncTime);
}

DiskSpace Volume::space() const {
  struct statvfs status {};
  if (!call(
          [&] { return ::fstatvfs(directory_.fd.get(), &status) == 0 ? Status() : Error{ErrorCode::Io}; })) {
    return kUnmeasuredDisk;
  }
  return DiskSpace{status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize};
}

Volume::TimedCall::TimedCall(const Volume& volume, std::chrono::seconds limit) : volume_(volume) {
  if (volume.is_watched_) {
    const Clock::time_point deadline = Clock::now() + limit;
    deadline_ = volume.deadlines_.with([&](auto& deadlines) { return deadlines.insert(deadline); });
  }
}

Volume::TimedCall::~TimedCall() {
  if (deadline_) {
    volume_.deadlines_.with([&](auto& deadlines) { deadlines.erase(*deadline_); });
  }
}

void Volume::count_overdue_calls() const {
  const Clock::time_point now = Clock::now();
  const auto [before, after] = deadlines_.with([&](const auto& deadlines) {
    const auto count = static_cast<size_t>(std::distance(deadlines.begin(), deadlines.upper_bound(now)));
    return std::pair(overdue_calls_.exchange(count), count);
  });
  if (before == 0 && after > 0) {
    log::error("{} is stalled; going on without it", util::printable(path()));
  } else if (before > 0 && after == 0) {
    log::info("{} answers again", util::printable(path()));
  }
}

Status Volume::await(std::future<Status>& job, const Volume* other) const {
  while (job.wait_for(kAwaitInterval) != std::future_status::ready) {
    count_overdue_calls();
    for (const Volume* volume : {this, other}) {
      if (volume != nullptr && !volume->is_usable()) {
        return volume->unusable();
      }
    }
  }
  return job.get();
}

void Volume::watch() {
  if (!is_watched_) {
    return;
  }
  count_overdue_calls();
  if (!is_lost() && !is_probing_.exchange(true)) {
    thread_.post([this] {
      probe();
      is_probing_ = false;
    });
  }
}

Result<bool> Volume::check_present() const {
  const auto label = util::File::open(path_of(kLabelFile), O_RDONLY);
  if (label || label.error().code == ErrorCode::Busy) {
    return label ? Result<bool>(true) : label.error();
  }
  failure_.exchange(label.error().message);
  if (!is_gone_.exchange(true)) {
    log::error("{} is gone; going on without it: {}", util::printable(path()), label.error().message);
  }
  return false;
}

void Volume::probe() {
  const TimedCall timed(*this, has_failed_write_ ? kMaxSyncTime : kMaxCallTime);
  const Result<bool> is_present = check_present();
  if (is_present && !*is_present) {
    ++failed_probes_;
    return;
  }
  if (is_present && is_gone_) {
    note_found();
  }
  if (has_failed_write_ && util::replace_small_file(path_of("trial"), "statecache") &&
      util::remove_file(path_of("trial"))) {
    has_failed_write_ = false;
    log::info("{} takes writes again", util::printable(path()));
  }
}

void Volume::note_found() {
  is_gone_ = false;
  failed_probes_ = 0;
  log::info("{} is there again", util::printable(path()));
}

void Volume::note_failed_write(const Error& cause) const {
  if (is_watched_ && cause.code != ErrorCode::Busy && !is_gone_) {
    failure_.exchange(cause.message);
    if (!has_failed_write_.exchange(true)) {
      log::error("{} gets no files until it takes writes again: {}", util::printable(path()), cause.message);
    }
  }
}

Error Volume::unusable() const {
  return util::fail(ErrorCode::Busy, "{} is {}", util::printable(path()), is_gone_ ? "gone" : "stalled");
}

std::pair<std::string, std::string> Volume::state() const {
  if (const size_t calls = overdue_calls_; calls > 0 && !is_gone_) {
    return {"stalled", fmt::format("calls that haven't returned in time: {}", calls)};
  }
  if (is_gone_ || has_failed_write_) {
    return {is_gone_ ? "gone" : "read_only", failure_.get()};
  }
  return {is_draining_ ? "draining" : "serving", ""};
}

}  // namespace statecache::store
