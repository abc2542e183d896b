#include "model_files/file_digest.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <vector>

#include "protocol/address.h"
#include "statecache/manifest.h"
#include "util/fail.h"
#include "util/sha256.h"
#include "util/text.h"
#include "util/try.h"
#include "util/unique_fd.h"

namespace statecache::model_files {
namespace {

namespace fs = std::filesystem;

Error unreadable(const std::string& path) {
  const int number = errno;
  return util::os_error(ErrorCode::Io, "can't read " + util::quote(path), number);
}

Result<FileDigest> stamp_of(int fd, const std::string& path) {
  struct stat status {};
  if (fd < 0 || ::fstat(fd, &status) != 0) {
    return unreadable(path);
  }
  const int64_t changed_ns = status.st_ctim.tv_sec * 1'000'000'000 + status.st_ctim.tv_nsec;
  const std::string inode = fmt::format("{}-{}", status.st_dev, status.st_ino);
  return FileDigest{
      .path = path, .inode = inode, .stamp = fmt::format("{}-{}-{}", inode, status.st_size, changed_ns)};
}

fs::path memo_directory() {
  const std::string cache = protocol::environment("XDG_CACHE_HOME");
  const std::string home = protocol::environment("HOME");
  return cache.empty() && home.empty() ? ""
                                       : (cache.empty() ? home + "/.cache" : cache) + "/statecache/digests";
}

}  // namespace

bool FileDigest::may_have_been_written() const {
  const util::UniqueFd file(::open(path.c_str(), O_PATH | O_CLOEXEC));
  const Result<FileDigest> now = stamp_of(file.get(), path);
  return now && now->inode == inode && now->stamp != stamp;
}

Result<FileDigest> digest_file(const std::string& path) {
  const util::UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  SC_ASSIGN(FileDigest digest, stamp_of(file.get(), path));
  const fs::path memos = memo_directory();
  if (!memos.empty() && std::ifstream(memos / digest.stamp) >> digest.sha256 && digest.sha256.size() == 64) {
    return digest;
  }
  util::Sha256 hash;
  std::vector<std::byte> piece(1 << 20);
  for (ssize_t size = 0; (size = ::read(file.get(), piece.data(), piece.size())) != 0;) {
    if (size < 0) {
      return unreadable(path);
    }
    hash.raw({piece.data(), static_cast<size_t>(size)});
  }
  SC_ASSIGN(const FileDigest after, stamp_of(file.get(), path));
  if (after.stamp != digest.stamp) {
    return util::fail(ErrorCode::Busy, "{} is being written", util::quote(path));
  }
  digest.sha256 = to_hex(hash.finish());
  if (std::error_code ignored; !memos.empty()) {
    fs::create_directories(memos, ignored);
    std::ofstream(memos / digest.stamp) << digest.sha256;
  }
  return digest;
}

std::string joint_digest(std::span<const FileDigest> files) {
  util::Sha256 joined;
  for (const FileDigest& file : files) {
    joined.field(file.sha256);
  }
  return "sha256:" + (files.size() == 1 ? files.front().sha256 : to_hex(joined.finish()));
}

}  // namespace statecache::model_files
