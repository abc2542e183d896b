// An open block file, whose calls count towards its volume's health. It borrows the volume. Thread-safe.
#pragma once

#include "store/disk/volume.h"

namespace statecache::store {

class VolumeFile {
 public:
  // A wrong owner or mode is Busy: it says nothing about the bytes, and an operator can put it right.
  static Result<VolumeFile> open(const Volume& volume, uint64_t file_id);
  // `flags` are added to O_WRONLY.
  static Result<VolumeFile> open_for_writing(const Volume& volume, uint64_t file_id, int flags);

  const Volume& volume() const { return *volume_; }
  const std::string& path() const { return file_.path; }
  util::UniqueFd take_descriptor() { return std::move(file_.fd); }

  // These are as in util::File.
  Result<uint64_t> size() const { return file_.size(); }
  bool is_resident(uint64_t offset, uint64_t bytes) const { return file_.is_resident(offset, bytes); }
  Status read_at(uint64_t offset, util::MutableBytes output) const;
  Status bring_into_cache(uint64_t offset, uint64_t bytes) const;
  Status write_at(uint64_t offset, std::span<iovec> parts) const;
  Status write_at(uint64_t offset, std::string_view bytes) const;
  Status sync() const;
  // Spares the writes of that many bytes most of their bookkeeping, if the file system can. The size stays.
  void preallocate(uint64_t bytes) const;
  // Starts its way to the disk, and doesn't wait for the outcome.
  void start_write_back() const;
  // Writes this one's first bytes to the target. A failure to read them is Damaged.
  Status copy_to(const VolumeFile& target, uint64_t bytes) const;

 private:
  VolumeFile(const Volume& volume, util::File file) : volume_(&volume), file_(std::move(file)) {}

  Status note_write(Status written) const;

  const Volume* volume_;
  util::File file_;
};

}  // namespace statecache::store
