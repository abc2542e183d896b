#include "cli/files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <random>

#include "util/fail.h"
#include "util/text.h"

namespace statecache::cli {
namespace {

Error path_error(std::string_view action, std::string_view path, int number) {
  return util::os_error(ErrorCode::InvalidArgument,
                        fmt::format("can't {} '{}'", action, util::printable(path)), number);
}

int64_t modified_ns(const struct stat& status) {
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

std::string path_of_descriptor(int fd) {
  return fmt::format("/proc/self/fd/{}", fd);
}

}  // namespace

Error in_file(std::string_view path, const Error& error) {
  return util::invalid("{}: {}", path == "-" ? "standard input" : util::printable(path), error.message);
}

Result<std::string> read_small_file(const std::string& path, size_t max_bytes) {
  const util::UniqueFd fd(path == "-" ? ::dup(STDIN_FILENO) : ::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd) {
    return path_error("open", path, errno);
  }
  std::array<char, 64 << 10> chunk{};
  std::string content;
  // It then doubles to a limit that is a power of two, and never past it.
  content.reserve(chunk.size());
  while (true) {
    const ssize_t count = ::read(fd.get(), chunk.data(), chunk.size());
    if (count == 0) {
      return content;
    }
    if (count < 0 && errno != EINTR) {
      return path_error("read", path, errno);
    }
    const auto bytes = static_cast<size_t>(std::max<ssize_t>(count, 0));
    if (content.size() + bytes > max_bytes) {
      return in_file(path,
                     util::invalid("the file is larger than the limit of {}", util::format_bytes(max_bytes)));
    }
    content.append(chunk.data(), bytes);
  }
}

std::vector<std::string> names_in_folder(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names);
  return names;
}

Result<InputFile> InputFile::open(const std::string& path) {
  InputFile file;
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  file.fd_.reset(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (!file.fd_ || ::fstat(file.fd_.get(), &status) != 0) {
    return path_error("open", path, errno);
  }
  if (!S_ISREG(status.st_mode)) {
    return in_file(path, util::invalid("expected a regular file, not a directory, pipe or device"));
  }
  file.size_ = static_cast<uint64_t>(status.st_size);
  file.modified_ns_ = modified_ns(status);
  return file;
}

Status InputFile::read(uint64_t offset, util::MutableBytes buffer) const {
  while (!buffer.empty()) {
    const ssize_t count = ::pread(fd_.get(), buffer.data(), buffer.size(), static_cast<off_t>(offset));
    if (count > 0) {
      buffer = buffer.subspan(static_cast<size_t>(count));
      offset += static_cast<uint64_t>(count);
    } else if (count == 0) {
      return util::invalid("the file was cut off at byte {} while it was being read", offset);
    } else if (errno != EINTR) {
      return util::os_error(ErrorCode::InvalidArgument, "can't read the file", errno);
    }
  }
  return {};
}

Status InputFile::check_unchanged() const {
  struct stat status {};
  if (::fstat(fd_.get(), &status) != 0 || static_cast<uint64_t>(status.st_size) != size_ ||
      modified_ns(status) != modified_ns_) {
    return util::invalid("the file changed while it was being read");
  }
  return {};
}

OutputFile::~OutputFile() {
  if (linked_) {
    ::unlink(temporary_.c_str());
  }
}

Status OutputFile::open() {
  struct stat existing {};
  const bool exists = ::stat(path_.c_str(), &existing) == 0;
  if (!exists && errno != ENOENT) {
    return path_error("write", path_, errno);
  }
  if (path_ == "-" || path_.ends_with('/') || (exists && !S_ISREG(existing.st_mode))) {
    return util::invalid("can't write '{}': expected a regular file, not a directory, pipe or device",
                         util::printable(path_));
  }
  std::error_code error;
  const auto target = std::filesystem::weakly_canonical(std::filesystem::absolute(path_, error), error);
  if (error) {
    return path_error("write", path_, error.value());
  }
  target_ = target;
  std::random_device random;
  temporary_ = target.parent_path() / fmt::format(".statecache-{:08x}{:08x}.tmp", random(), random());

  // A file without a name goes away even if this process is killed. Not every file system has them.
  const mode_t mode = exists ? existing.st_mode & 0777U : 0666U;
  fd_.reset(::open(target.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
  if (!fd_ || ::access(path_of_descriptor(fd_.get()).c_str(), F_OK) != 0) {
    const int named = ::open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
    if (named < 0) {
      return path_error("write", path_, errno);
    }
    fd_.reset(named);
    linked_ = true;
  }
  if (exists) {
    ::fchmod(fd_.get(), mode);  // the umask may have narrowed it, which is safe to leave if this fails
  }
  return {};
}

Status OutputFile::append(util::Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(fd_.get(), bytes.data(), bytes.size());
    if (count >= 0) {
      bytes = bytes.subspan(static_cast<size_t>(count));
    } else if (errno != EINTR) {
      return write_error(errno);
    }
  }
  return {};
}

Status OutputFile::commit() {
  // Otherwise a power cut could leave the new name on a file with holes, which has no checksum to show them.
  if (::fdatasync(fd_.get()) != 0) {
    return write_error(errno);
  }
  if (!linked_ && ::linkat(AT_FDCWD, path_of_descriptor(fd_.get()).c_str(), AT_FDCWD, temporary_.c_str(),
                           AT_SYMLINK_FOLLOW) != 0) {
    return write_error(errno);
  }
  linked_ = true;
  if (::rename(temporary_.c_str(), target_.c_str()) != 0) {
    return write_error(errno);
  }
  linked_ = false;
  return {};
}

Error OutputFile::write_error(int number) const {
  return {ErrorCode::Io, path_error("write", path_, number).message};
}

}  // namespace statecache::cli
