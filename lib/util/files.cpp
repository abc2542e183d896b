#include "util/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <memory>
#include <vector>

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::util {
namespace {

ErrorCode code_of(int number) {
  switch (number) {
    case ENOSPC:
    case EDQUOT:
      return ErrorCode::NoSpace;
    case EMFILE:
    case ENFILE:
    case ENOMEM:
    case ENOBUFS:
    case EAGAIN:
      return ErrorCode::Busy;
    case ENOENT:
      return ErrorCode::Damaged;
    default:
      return ErrorCode::Io;
  }
}

Status send(const File& from, uint64_t offset, uint64_t bytes, int to) {
  auto position = static_cast<off_t>(offset);
  while (bytes > 0) {
    const ssize_t sent = ::sendfile(to, from.fd.get(), &position, bytes);
    if (sent == 0) {
      return fail(ErrorCode::Damaged, "{} ends at byte {}", printable(from.path), position);
    }
    if (sent < 0 && errno != EINTR) {
      return file_error("read", from.path, errno);
    }
    bytes -= std::max<ssize_t>(sent, 0);
  }
  return {};
}

Status write_and_rename(const std::string& temporary, const std::string& path, std::string_view content) {
  SC_ASSIGN(const File file, File::open(temporary, O_WRONLY | O_CREAT | O_TRUNC));
  SC_TRY(file.write_at(0, content));
  SC_TRY(file.sync());
  if (::rename(temporary.c_str(), path.c_str()) != 0) {
    return file_error("replace", path, errno);
  }
  return {};
}

}  // namespace

Error file_error(std::string_view action, const std::string& path, int number) {
  return os_error(code_of(number), fmt::format("can't {} {}", action, printable(path)), number);
}

Result<File> File::open(std::string path, int flags) {
  UniqueFd fd(::open(path.c_str(), flags | O_CLOEXEC, 0600));
  if (!fd) {
    return file_error("open", path, errno);
  }
  return File{std::move(fd), std::move(path)};
}

Result<uint64_t> File::size() const {
  struct stat status {};
  if (::fstat(fd.get(), &status) != 0) {
    return file_error("examine", path, errno);
  }
  return static_cast<uint64_t>(status.st_size);
}

Status File::read_at(uint64_t offset, MutableBytes output) const {
  while (!output.empty()) {
    const ssize_t count = ::pread(fd.get(), output.data(), output.size(), static_cast<off_t>(offset));
    if (count == 0) {
      return fail(ErrorCode::Damaged, "{} ends before byte {}", printable(path), offset + output.size());
    }
    if (count > 0) {
      output = output.subspan(count);
      offset += count;
    } else if (errno != EINTR) {
      return file_error("read", path, errno);
    }
  }
  return {};
}

Status File::write_at(uint64_t offset, std::span<iovec> parts) const {
  while (!parts.empty()) {
    const int part_count = static_cast<int>(std::min<size_t>(parts.size(), IOV_MAX));
    const ssize_t count = ::pwritev(fd.get(), parts.data(), part_count, static_cast<off_t>(offset));
    if (count < 0) {
      if (errno == EINTR) {
        continue;
      }
      return file_error("write", path, errno);
    }
    auto left = static_cast<size_t>(count);
    offset += left;
    for (; !parts.empty() && left >= parts.front().iov_len; parts = parts.subspan(1)) {
      left -= parts.front().iov_len;
    }
    if (left > 0) {
      parts.front() = {static_cast<char*>(parts.front().iov_base) + left, parts.front().iov_len - left};
    }
  }
  return {};
}

Status File::write_at(uint64_t offset, std::string_view bytes) const {
  iovec part{const_cast<char*>(bytes.data()), bytes.size()};
  return write_at(offset, std::span(&part, 1));
}

bool File::is_resident(uint64_t offset, uint64_t bytes) const {
  const auto page_bytes = static_cast<uint64_t>(::getpagesize());
  const uint64_t span = bytes + offset % page_bytes;
  std::vector<unsigned char> pages((span + page_bytes - 1) / page_bytes);
  // Nothing touches the mapping, so it can't raise SIGBUS.
  void* memory =
      ::mmap(nullptr, span, PROT_NONE, MAP_SHARED, fd.get(), static_cast<off_t>(offset + bytes - span));
  if (memory == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr): the system's macro
    return false;
  }
  const bool is_known = ::mincore(memory, span, pages.data()) == 0;
  ::munmap(memory, span);
  return is_known && std::ranges::all_of(pages, [](unsigned char page) { return (page & 1) != 0; });
}

Status File::bring_into_cache(uint64_t offset, uint64_t bytes) const {
  // For a few pages, checking costs more than reading them.
  if (bytes >= (1 << 20) && is_resident(offset, bytes)) {
    return {};
  }
  // Sending the pages nowhere waits for them without copying them.
  const UniqueFd nowhere(::open("/dev/null", O_WRONLY | O_CLOEXEC));
  if (!nowhere) {
    return os_error(ErrorCode::Busy, "can't open /dev/null", errno);
  }
  return send(*this, offset, bytes, nowhere.get());
}

Status File::sync() const {
  if (::fsync(fd.get()) != 0) {
    return file_error("sync", path, errno);
  }
  return {};
}

Status make_directory(const std::string& path) {
  if (::mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) {
    return file_error("create", path, errno);
  }
  return {};
}

Status make_private_directory(const std::string& path) {
  SC_TRY(make_directory(path));
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != ::geteuid() ||
      (status.st_mode & 077) != 0) {
    return fail(ErrorCode::Refused, "{} isn't a directory of this user alone; remove it", printable(path));
  }
  return {};
}

Status sync_directory(const std::string& path) {
  SC_ASSIGN(const File directory, File::open(path, O_RDONLY | O_DIRECTORY));
  return directory.sync();
}

Status remove_file(const std::string& path) {
  if (::unlink(path.c_str()) != 0 && errno != ENOENT) {
    return file_error("remove", path, errno);
  }
  return {};
}

Status list_directory(const std::string& path, const std::function<void(std::string_view)>& visit) {
  const std::unique_ptr<DIR, int (*)(DIR*)> directory(::opendir(path.c_str()), ::closedir);
  if (!directory) {
    return file_error("list", path, errno);
  }
  while (true) {
    errno = 0;
    const dirent* item = ::readdir(directory.get());
    if (item == nullptr) {
      return errno == 0 ? Status() : file_error("list", path, errno);
    }
    const std::string_view name = item->d_name;
    if (name != "." && name != "..") {
      visit(name);
    }
  }
}

Result<std::optional<std::string>> read_small_file(const std::string& path, uint64_t max_bytes) {
  const auto file = File::open(path, O_RDONLY);
  if (!file) {
    if (file.error().code == ErrorCode::Damaged) {
      return std::nullopt;
    }
    return file.error();
  }
  SC_ASSIGN(const uint64_t size, file->size());
  if (size > max_bytes) {
    return fail(ErrorCode::Damaged, "{} has {} bytes, expected at most {}", printable(path), size, max_bytes);
  }
  std::string content(size, '\0');
  const MutableBytes bytes = std::as_writable_bytes(std::span(content));
  if (file->read_at(0, bytes)) {
    return content;
  }
  // A second I/O error is taken for a bad sector. That is damage, which doesn't keep the store from opening.
  if (const Status read = file->read_at(0, bytes); !read) {
    return Error{read.error().code == ErrorCode::Io ? ErrorCode::Damaged : read.error().code,
                 read.error().message};
  }
  return content;
}

Status replace_small_file(const std::string& path, std::string_view content) {
  const std::string temporary = path + ".new";
  if (Status status = write_and_rename(temporary, path, content); !status) {
    ::unlink(temporary.c_str());
    return status;
  }
  return sync_directory(path.substr(0, path.rfind('/')));
}

}  // namespace statecache::util
