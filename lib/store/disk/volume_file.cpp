#include "store/disk/volume_file.h"

#include <fcntl.h>

#include <cerrno>

#include "util/try.h"

namespace statecache::store {
namespace {

// No single call moves more, so that a large file isn't taken for a stall.
constexpr uint64_t kMaxWarmBytes = 32 << 20;
constexpr uint64_t kCopyBufferBytes = 1 << 20;

}  // namespace

Result<VolumeFile> VolumeFile::open(const Volume& volume, uint64_t file_id) {
  return volume.call([&]() -> Result<VolumeFile> {
    std::string path = volume.block_path(file_id);
    util::UniqueFd fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!fd && errno == ENOENT && volume.is_watched()) {
      // A disk that has just left takes its files along. One that has just come back has them again.
      SC_ASSIGN(const bool is_present, volume.check_present());
      if (!is_present) {
        return volume.unusable();
      }
      fd = util::UniqueFd(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    }
    if (fd) {
      return VolumeFile(volume, {std::move(fd), std::move(path)});
    }
    const int number = errno;
    Error error = util::file_error("open", path, number);
    if (number == EACCES || number == EPERM) {
      error.code = ErrorCode::Busy;
    }
    return error;
  });
}

Result<VolumeFile> VolumeFile::open_for_writing(const Volume& volume, uint64_t file_id, int flags) {
  auto file = volume.call([&] { return util::File::open(volume.block_path(file_id), O_WRONLY | flags); });
  if (file) {
    return VolumeFile(volume, *std::move(file));
  }
  // Someone has deleted a directory, and the next put needn't fail too.
  const bool is_missing = file.error().code == ErrorCode::Damaged;
  if (!is_missing || !volume.create_layout()) {
    volume.note_failed_write(file.error());
  }
  return is_missing ? Error{ErrorCode::Io, file.error().message} : file.error();
}

Status VolumeFile::read_at(uint64_t offset, util::MutableBytes output) const {
  return volume_->call([&] { return file_.read_at(offset, output); });
}

Status VolumeFile::bring_into_cache(uint64_t offset, uint64_t bytes) const {
  for (uint64_t done = 0; done < bytes; done += kMaxWarmBytes) {
    SC_TRY(volume_->call(
        [&] { return file_.bring_into_cache(offset + done, std::min(bytes - done, kMaxWarmBytes)); }));
  }
  return {};
}

Status VolumeFile::note_write(Status written) const {
  if (!written) {
    volume_->note_failed_write(written.error());
  }
  return written;
}

Status VolumeFile::write_at(uint64_t offset, std::span<iovec> parts) const {
  return note_write(volume_->call([&] { return file_.write_at(offset, parts); }));
}

Status VolumeFile::write_at(uint64_t offset, std::string_view bytes) const {
  return note_write(volume_->call([&] { return file_.write_at(offset, bytes); }));
}

Status VolumeFile::sync() const {
  return note_write(volume_->call([&] { return file_.sync(); }, kMaxSyncTime));
}

void VolumeFile::preallocate(uint64_t bytes) const {
  (void)volume_->call([&] {
    (void)::fallocate(file_.fd.get(), FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(bytes));
    return Status();
  });
}

void VolumeFile::start_write_back() const {
  const auto start = [&] {
    ::sync_file_range(file_.fd.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
    return Status();
  };
  (void)volume_->call(start, kMaxSyncTime);
}

// Through a buffer, so that a failure or a stall is put down to the right volume.
Status VolumeFile::copy_to(const VolumeFile& target, uint64_t bytes) const {
  std::vector<std::byte> buffer(std::min(bytes, kCopyBufferBytes));
  for (uint64_t offset = 0; offset < bytes; offset += buffer.size()) {
    const util::MutableBytes part =
        std::span(buffer).first(std::min<uint64_t>(buffer.size(), bytes - offset));
    if (const Status read = read_at(offset, part); !read) {
      return read.error().code == ErrorCode::Io ? Error{ErrorCode::Damaged, read.error().message} : read;
    }
    SC_TRY(target.write_at(offset, util::as_text(part)));
  }
  return {};
}

}  // namespace statecache::store
