#include "llama/proxy/slot_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <filesystem>
#include <random>

#include "protocol/address.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::proxy {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "statecache-llama-";
// A server makes a file before its proxy can lock it.
constexpr std::chrono::minutes kLongestUnlockedTime{1};
constexpr std::chrono::minutes kLongestSpareTime{1};

Error file_error(std::string_view action, const std::string& path, int number = errno) {
  return util::os_error(ErrorCode::Io, fmt::format("can't {} {}", action, util::quote(path)), number);
}

// Fails while another process has it locked.
util::UniqueFd open_locked(const std::string& path) {
  util::UniqueFd fd(::open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  return fd && ::flock(fd.get(), LOCK_EX | LOCK_NB) == 0 ? std::move(fd) : util::UniqueFd();
}

}  // namespace

void SlotDirectory::sweep() const {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, ignored)) {
    if (entry.path().filename().string().starts_with(kPrefix) && entry.path().extension() == ".slot" &&
        entry.last_write_time(ignored) < fs::file_time_type::clock::now() - kLongestUnlockedTime &&
        open_locked(entry.path())) {
      fs::remove(entry.path(), ignored);
    }
  }
}

SlotFile::SlotFile(const std::string& directory) {
  std::random_device random;
  name_ = fmt::format("{}{:08x}{:08x}{:08x}.slot", kPrefix, random(), random(), random());
  path_ = directory + "/" + name_;
}

Result<std::shared_ptr<SlotFile>> SlotFile::reserve(const SlotDirectory& directory) {
  auto file = std::make_shared<SlotFile>(directory.path);
  if (directory.links_to_memory) {
    file->fd_ = util::UniqueFd(::memfd_create("slot", MFD_CLOEXEC));
    const std::string target = fmt::format("/proc/{}/fd/{}", ::getpid(), file->fd_.get());
    if (!file->fd_ || ::symlink(target.c_str(), file->path_.c_str()) != 0) {
      return file_error("make", file->path_);
    }
  }
  return file;
}

SlotFile::~SlotFile() {
  ::unlink(path_.c_str());
  if (!mapping_.empty()) {
    ::munmap(mapping_.data(), mapping_.size());
  }
}

Status SlotFile::map(uint64_t bytes, int protection, int flags) {
  void* memory = ::mmap(nullptr, bytes, protection, MAP_SHARED | flags, fd_.get(), 0);
  if (memory == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr): the system's macro
    return file_error("map", path_);
  }
  mapping_ = {static_cast<std::byte*>(memory), bytes};
  ::flock(fd_.get(), LOCK_SH | LOCK_NB);  // against another proxy's sweep
  return {};
}

Result<std::span<std::byte>> SlotFile::create(uint64_t bytes) {
  if (!fd_) {
    fd_ = util::UniqueFd(::open(path_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0640));
  }
  if (!mapping_.empty()) {
    ::munmap(mapping_.data(), mapping_.size());
    mapping_ = {};
  }
  if (fd_ && ::ftruncate(fd_.get(), static_cast<off_t>(bytes)) != 0) {
    return file_error("write", path_);
  }
  // Without the space in hand, a full directory would be a SIGBUS.
  if (const int number = fd_ ? ::posix_fallocate(fd_.get(), 0, static_cast<off_t>(bytes)) : errno;
      number != 0) {
    return file_error("write", path_, number);
  }
  SC_TRY(map(bytes, PROT_READ | PROT_WRITE, MAP_POPULATE));
  return mapping_;
}

Status SlotFile::open(uint64_t bytes) {
  if (!fd_) {
    fd_ = util::UniqueFd(::open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  }
  struct stat status {};
  if (!fd_ || ::fstat(fd_.get(), &status) != 0) {
    Error error = file_error("read the server's slot file", path_);
    error.message += "; --slot-dir must be the server's --slot-save-path";
    return error;
  }
  if (static_cast<uint64_t>(status.st_size) != bytes) {
    return util::fail(ErrorCode::Refused, "the slot file has {} bytes of {}", status.st_size, bytes);
  }
  return map(bytes, PROT_READ, 0);
}

Result<std::shared_ptr<SlotFile>> SpareFile::take(const SlotDirectory& directory) {
  if (const std::lock_guard lock(mutex_); file_) {
    return std::move(file_);
  }
  return SlotFile::reserve(directory);
}

void SpareFile::give_back(std::shared_ptr<SlotFile> file) {
  const std::lock_guard lock(mutex_);
  file_.swap(file);
  given_back_ = std::chrono::steady_clock::now();
}

void SpareFile::drop_if_old() {
  std::shared_ptr<SlotFile> old;  // freed after the lock
  const std::lock_guard lock(mutex_);
  if (std::chrono::steady_clock::now() > given_back_ + kLongestSpareTime) {
    old.swap(file_);
  }
}

Result<PrivateDirectory> PrivateDirectory::make(const std::string& parent) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(parent, ignored)) {
    // An empty one may be another process's that isn't locked yet.
    if (entry.path().filename().string().starts_with(kPrefix) && protocol::check_private_dir(entry.path()) &&
        !fs::is_empty(entry.path(), ignored) && open_locked(entry.path())) {
      fs::remove_all(entry.path(), ignored);
    }
  }
  std::string path = fmt::format("{}/{}XXXXXX", fs::absolute(parent, ignored).string(), kPrefix);
  if (::mkdtemp(path.data()) == nullptr) {
    return file_error("make a directory in", parent);
  }
  return PrivateDirectory{path, open_locked(path)};
}

}  // namespace statecache::proxy
