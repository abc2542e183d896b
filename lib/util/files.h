// System calls on files, with errors as values. Thread-safe.
//
// A full disk is ErrorCode::NoSpace, running out of descriptors or memory is Busy, a file that is missing
// or ends early is Damaged, and the rest is Io.
#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "statecache/error.h"
#include "util/bytes.h"
#include "util/unique_fd.h"

namespace statecache::util {

Error file_error(std::string_view action, const std::string& path, int number);

struct File {
  UniqueFd fd;
  std::string path;

  // New files are for this user alone: they hold prompts.
  static Result<File> open(std::string path, int flags);

  Result<uint64_t> size() const;
  Status read_at(uint64_t offset, MutableBytes output) const;
  Status write_at(uint64_t offset, std::span<iovec> parts) const;
  Status write_at(uint64_t offset, std::string_view bytes) const;
  Status sync() const;
  // Whether those bytes are in the page cache. It starts no I/O.
  bool is_resident(uint64_t offset, uint64_t bytes) const;
  // Returns once those bytes are in the page cache.
  Status bring_into_cache(uint64_t offset, uint64_t bytes) const;
};

Status make_directory(const std::string& path);  // succeeds if it exists
// The same where anyone may create names. One that exists must be this user's alone.
Status make_private_directory(const std::string& path);
Status sync_directory(const std::string& path);
Status remove_file(const std::string& path);  // succeeds if it is gone already
Status list_directory(const std::string& path, const std::function<void(std::string_view name)>& visit);

// Nothing if there is no such file.
Result<std::optional<std::string>> read_small_file(const std::string& path, uint64_t max_bytes);
// Whole or not at all, also across a power loss.
Status replace_small_file(const std::string& path, std::string_view content);

// What a file of that size takes on a file system with 4 KiB blocks.
constexpr uint64_t disk_bytes_of(uint64_t file_bytes) {
  return (file_bytes + 4095) / 4096 * 4096;
}

}  // namespace statecache::util
