#include "store/disk/data_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "util/fail.h"
#include "util/log.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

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

uint64_t disk_bytes_at(const std::string& path) {
  struct stat status {};
  return ::lstat(path.c_str(), &status) == 0 ? util::disk_bytes_of(status.st_size) : 0;
}

}  // namespace

Result<DataDir> DataDir::open(const std::string& path) {
  std::error_code error;
  std::filesystem::path absolute = std::filesystem::absolute(path, error).lexically_normal();
  if (!absolute.has_filename()) {
    absolute = absolute.parent_path();
  }
  if (!std::filesystem::exists(absolute, error)) {
    std::filesystem::create_directories(absolute.parent_path(), error);
    if (error) {
      return util::file_error("create", absolute.parent_path(), error.value());
    }
    SC_TRY(util::make_directory(absolute));
    SC_TRY(util::sync_directory(absolute.parent_path()));
  }
  SC_ASSIGN(DataDir dir, lock(absolute));
  const auto version = dir.version();
  if (!version && version.error().code != ErrorCode::Damaged) {
    return version.error();
  }
  if (!version || *version < kFormatVersion) {
    SC_TRY(version ? dir.raise_version() : dir.write_version());
  }
  SC_TRY(dir.create_layout());
  return dir;
}

Result<DataDir> DataDir::open_existing(const std::string& path) {
  auto dir = lock(path);
  if (dir ? !dir->has(kFormatFile) && !dir->has_layout() : dir.error().code == ErrorCode::Damaged) {
    return util::invalid("there is no store in {}", util::quote(path));
  }
  return dir;
}

Result<DataDir> DataDir::lock(const std::string& path) {
  SC_ASSIGN(util::File directory, util::File::open(path, O_RDONLY | O_DIRECTORY));
  // Locking the directory itself needs no write, so it works on a full disk and on a newer store.
  if (::flock(directory.fd.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) {
      return util::fail(ErrorCode::Busy, "the data directory {} is in use by another statecached",
                        util::quote(directory.path));
    }
    return util::file_error("lock", directory.path, errno);
  }
  return DataDir(std::move(directory));
}

bool DataDir::has(std::string_view name) const {
  return ::access(path_of(name).c_str(), F_OK) == 0;
}

bool DataDir::has_layout() const {
  return has("manifests") && ::access(shard_path(0).c_str(), F_OK) == 0 &&
         ::access(shard_path(kShards - 1).c_str(), F_OK) == 0 &&
         ::access(shard_path(kShards).c_str(), F_OK) != 0;
}

Result<uint32_t> DataDir::version() const {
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
Status DataDir::raise_version() const {
  log::info("upgrading the store to format version {}, which earlier releases can't open", kFormatVersion);
  SC_ASSIGN(const util::File file, util::File::open(path_of(kFormatFile), O_WRONLY));
  SC_TRY(file.write_at(0, fmt::format("{}{}\n", kFormatPrefix, kFormatVersion)));
  return file.sync();
}

// Opening deletes files that it doesn't know, so it must never adopt someone else's directories.
Status DataDir::write_version() const {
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

Status DataDir::create_layout() const {
  SC_TRY(util::make_directory(index_path()));
  SC_TRY(util::make_directory(manifests_path()));
  SC_TRY(util::make_directory(path_of("blocks")));
  for (uint32_t shard = 0; shard < kShards; ++shard) {
    SC_TRY(util::make_directory(shard_path(shard)));
  }
  SC_TRY(util::sync_directory(path_of("blocks")));
  SC_TRY(util::sync_directory(
      manifests_path()));  // a kill may have come between a manifest's rename and its sync
  return directory_.sync();
}

uint32_t DataDir::shard_of(uint64_t file_id) {
  // Ids are nanoseconds, consecutive within a put. This keeps a put in one or two directories, so that
  // syncing it is cheap.
  return (file_id >> 20U) % kShards;
}

std::string DataDir::shard_path(uint32_t shard) const {
  return fmt::format("{}/blocks/{:02x}", path(), shard);
}

std::string DataDir::block_path(uint64_t file_id) const {
  return fmt::format("{}/{:016x}", shard_path(shard_of(file_id)), file_id);
}

Result<std::vector<uint64_t>> DataDir::list_blocks() const {
  std::vector<uint64_t> file_ids;
  for (uint32_t shard = 0; shard < kShards; ++shard) {
    SC_TRY(util::list_directory(shard_path(shard), [&](std::string_view name) {
      uint64_t file_id = 0;
      if (name.size() == 16 && std::from_chars(name.begin(), name.end(), file_id, 16).ptr == name.end() &&
          shard_of(file_id) == shard) {
        file_ids.push_back(file_id);
      }
    }));
  }
  std::ranges::sort(file_ids);
  return file_ids;
}

Status DataDir::sync_file_system() const {
  if (::syncfs(directory_.fd.get()) != 0) {
    return util::file_error("sync", path(), errno);
  }
  return {};
}

DiskSpace DataDir::space() const {
  struct statvfs status {};
  if (::fstatvfs(directory_.fd.get(), &status) != 0) {
    return kUnmeasuredDisk;
  }
  return DiskSpace{status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize};
}

uint64_t DataDir::measure_overhead_bytes() const {
  uint64_t bytes = 0;
  for (const std::string& directory : {path(), index_path(), manifests_path(), path_of("blocks")}) {
    // A directory that can't be listed just now counts as empty until the next measurement.
    (void)util::list_directory(directory, [&](std::string_view name) {
      bytes += disk_bytes_at(directory + "/" + std::string(name));
    });
  }
  return bytes;
}

}  // namespace statecache::store
