#include "llama/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <vector>

#include "statecache/manifest.h"
#include "util/fail.h"
#include "util/sha256.h"
#include "util/text.h"
#include "util/try.h"
#include "wire/address.h"

namespace statecache::proxy {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "statecache-llama-";

Error file_error(std::string_view action, const std::string& path, int number = errno) {
  return util::os_error(ErrorCode::Io, fmt::format("can't {} {}", action, util::quote(path)), number);
}

Result<FileDigest> stamp_of(int fd, const std::string& path) {
  struct stat status {};
  if (fd < 0 || ::fstat(fd, &status) != 0) {
    return file_error("read", path);
  }
  const int64_t changed_ns = status.st_ctim.tv_sec * 1'000'000'000 + status.st_ctim.tv_nsec;
  const std::string inode = fmt::format("{}-{}", status.st_dev, status.st_ino);
  return FileDigest{
      .path = path, .inode = inode, .stamp = fmt::format("{}-{}-{}", inode, status.st_size, changed_ns)};
}

fs::path memo_directory() {
  const std::string cache = wire::environment("XDG_CACHE_HOME");
  const std::string home = wire::environment("HOME");
  return cache.empty() && home.empty() ? ""
                                       : (cache.empty() ? home + "/.cache" : cache) + "/statecache/digests";
}

}  // namespace

SlotFile::SlotFile(const std::string& directory) {
  std::random_device random;
  name_ = fmt::format("statecache-{:08x}{:08x}{:08x}.slot", random(), random(), random());
  path_ = directory + "/" + name_;
}

SlotFile::~SlotFile() {
  if (!mapping_.empty()) {
    ::munmap(mapping_.data(), mapping_.size());
  }
  ::unlink(path_.c_str());
}

Result<std::span<std::byte>> SlotFile::map(int fd, uint64_t bytes, int protection) {
  void* memory = ::mmap(nullptr, bytes, protection, MAP_SHARED | MAP_POPULATE, fd, 0);
  if (memory == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr): the system's macro
    return file_error("map", path_);
  }
  mapping_ = {static_cast<std::byte*>(memory), bytes};
  return mapping_;
}

Result<std::span<std::byte>> SlotFile::create(uint64_t bytes) {
  const util::UniqueFd file(::open(path_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0640));
  // Without the space in hand, a full directory would be a SIGBUS.
  if (const int number = file ? ::posix_fallocate(file.get(), 0, static_cast<off_t>(bytes)) : errno;
      number != 0) {
    return file_error("write", path_, number);
  }
  return map(file.get(), bytes, PROT_READ | PROT_WRITE);
}

Result<std::span<const std::byte>> SlotFile::open() {
  const util::UniqueFd file(::open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status {};
  if (!file || ::fstat(file.get(), &status) != 0) {
    Error error = file_error("read the server's slot file", path_);
    error.message += "; --slot-dir must be the server's --slot-save-path";
    return error;
  }
  SC_ASSIGN(const std::span<const std::byte> content, map(file.get(), status.st_size, PROT_READ));
  return content;
}

Result<PrivateDirectory> PrivateDirectory::make(const std::string& parent) {
  const auto lock = [](const std::string& path) {
    util::UniqueFd fd(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    return fd && ::flock(fd.get(), LOCK_EX | LOCK_NB) == 0 ? std::move(fd) : util::UniqueFd();
  };
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(parent, ignored)) {
    // An empty one may be another process's that isn't locked yet.
    if (entry.path().filename().string().starts_with(kPrefix) && wire::check_private_dir(entry.path()) &&
        !fs::is_empty(entry.path(), ignored) && lock(entry.path())) {
      fs::remove_all(entry.path(), ignored);
    }
  }
  std::string path = fmt::format("{}/{}XXXXXX", fs::absolute(parent, ignored).string(), kPrefix);
  if (::mkdtemp(path.data()) == nullptr) {
    return file_error("make a directory in", parent);
  }
  return PrivateDirectory{path, lock(path)};
}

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
      return file_error("read", path);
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

}  // namespace statecache::proxy
