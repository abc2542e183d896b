// The preloaded library. See shim.h.
#include "faults/shim.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>

namespace statecache::test {
namespace {

using Kind = TraceRecord::Kind;
enum class Effect { Reads, Grows, Syncs, Unlinks, Lists, Other };

struct Shim {
  Shim() : directory(std::getenv("FAULT_DIR")) {
    const auto file = static_cast<int>(::syscall(SYS_openat, AT_FDCWD, std::getenv("FAULT_CONTROL"), O_RDWR));
    control = static_cast<ShimControl*>(
        ::mmap(nullptr, sizeof(ShimControl), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    ::close(file);
    if (const char* path = std::getenv("FAULT_TRACE")) {
      trace = static_cast<int>(::syscall(SYS_openat, AT_FDCWD, path, O_WRONLY | O_CREAT | O_TRUNC, 0600));
    }
  }

  const std::string directory;
  ShimControl* control = nullptr;
  int trace = -1;
  std::mutex mutex;  // keeps the trace in the order of the calls
};

Shim& shim() {
  static auto* const instance = new Shim;
  return *instance;
}

std::string path_of(int fd) {
  std::array<char, 4096> path{};
  const ssize_t size = ::readlink(("/proc/self/fd/" + std::to_string(fd)).c_str(), path.data(), path.size());
  return {path.data(), static_cast<size_t>(std::max<ssize_t>(size, 0))};
}

uint64_t inode_of(int fd) {
  struct stat status {};
  ::fstat(fd, &status);
  return status.st_ino;
}

bool is_watched(const std::string& path) {
  return path == shim().directory || path.starts_with(shim().directory + "/");
}

void record(Kind kind, uint64_t inode, uint64_t offset = 0, std::string_view path = {},
            std::string_view data = {}) {
  const TraceRecord header{kind, inode, offset, path.size(), data.size()};
  std::string bytes(reinterpret_cast<const char*>(&header), sizeof header);
  bytes.append(path).append(data);
  ::syscall(SYS_write, shim().trace, bytes.data(), bytes.size());
  shim().control->trace_bytes += bytes.size();
}

// Stalls or fails as the test has asked. Returns errno's value, or 0.
int interfere(const std::string& path, Effect effect) {
  ShimControl& control = *shim().control;
  if (control.stalled && path.find(control.stalled_path_part.data()) != std::string::npos &&
      (!control.stalls_only_unlinks || effect == Effect::Unlinks) &&
      (!control.stalls_only_listings || effect == Effect::Lists)) {
    ++control.waiting_calls;
    while (control.stalled) {
      ::usleep(1000);
    }
    --control.waiting_calls;
  }
  const bool full = control.stays_full;
  if (full && effect != Effect::Grows && effect != Effect::Syncs) {
    return 0;
  }
  const uint64_t call = ++control.calls;
  const uint64_t fail_at = control.fail_at;
  if (fail_at == 0 || call < fail_at || (call > fail_at && !full)) {
    return 0;
  }
  control.failed = true;
  if (path.find("/blocks/") != std::string::npos && path.size() - path.rfind('/') > 3 &&
      (effect == Effect::Reads || effect == Effect::Syncs)) {
    control.failed_on_block = true;
  }
  return full ? ENOSPC : EIO;
}

// `trace` gets the result of a call that succeeded.
template <class Call, class Trace>
long intercept(const std::string& path, Effect effect, const Call& call, const Trace& trace) {
  if (!is_watched(path)) {
    return call();
  }
  if (const int error = interfere(path, effect)) {
    errno = error;
    return -1;
  }
  if (shim().trace < 0) {
    return call();
  }
  const std::lock_guard lock(shim().mutex);
  const long result = call();
  if (result >= 0) {
    trace(result);
  }
  return result;
}

template <class Call>
long intercept_read(int fd, const Call& call) {
  return intercept(path_of(fd), Effect::Reads, call, [](long) {});
}

// At the file's position if `offset` is negative.
long intercept_write(int fd, const iovec* parts, int count, off_t offset) {
  return intercept(
      path_of(fd), Effect::Grows,
      [&] {
        return offset < 0 ? ::syscall(SYS_writev, fd, parts, count)
                          : ::syscall(SYS_pwritev, fd, parts, count, offset, 0);
      },
      [&](long written) {
        std::string data;
        for (int i = 0; i < count; ++i) {
          data.append(static_cast<const char*>(parts[i].iov_base), parts[i].iov_len);
        }
        data.resize(written);
        record(Kind::Write, inode_of(fd), offset < 0 ? ::lseek(fd, 0, SEEK_CUR) - written : offset, {}, data);
      });
}

// Only the trace needs to know: the machine's own power stays on.
int intercept_sync(int fd, Kind kind) {
  return static_cast<int>(intercept(
      path_of(fd), Effect::Syncs, [] { return 0; }, [&](long) { record(kind, inode_of(fd)); }));
}

}  // namespace

// Each replaces the C library's function of the quoted name.
extern "C" {
int shim_open(const char* path, int flags, mode_t mode) __asm__("open");
ssize_t shim_read(int fd, void* data, size_t size) __asm__("read");
ssize_t shim_pread(int fd, void* data, size_t size, off_t offset) __asm__("pread");
ssize_t shim_sendfile(int to, int from, off_t* offset, size_t size) __asm__("sendfile");
void* shim_opendir(const char* path) __asm__("opendir");
ssize_t shim_write(int fd, void* data, size_t size) __asm__("write");
ssize_t shim_pwrite(int fd, void* data, size_t size, off_t offset) __asm__("pwrite");
ssize_t shim_pwritev(int fd, const iovec* parts, int count, off_t offset) __asm__("pwritev");
int shim_ftruncate(int fd, off_t size) __asm__("ftruncate");
int shim_fsync(int fd) __asm__("fsync");
int shim_fdatasync(int fd) __asm__("fdatasync");
int shim_syncfs(int fd) __asm__("syncfs");
int shim_rename(const char* from, const char* to) __asm__("rename");
int shim_unlink(const char* path) __asm__("unlink");
int shim_mkdir(const char* path, mode_t mode) __asm__("mkdir");
}

int shim_open(const char* path, int flags, mode_t mode) {
  const bool creates = (flags & O_CREAT) != 0 && ::access(path, F_OK) != 0;
  const Effect effect = creates                           ? Effect::Grows
                        : (flags & O_ACCMODE) == O_RDONLY ? Effect::Reads
                                                          : Effect::Other;
  return static_cast<int>(intercept(
      path, effect, [&] { return ::syscall(SYS_openat, AT_FDCWD, path, flags, mode); },
      [&](long fd) {
        if (creates || (flags & O_TRUNC) != 0) {
          record(creates ? Kind::Create : Kind::Truncate, inode_of(static_cast<int>(fd)), 0, path);
        }
      }));
}

ssize_t shim_read(int fd, void* data, size_t size) {
  return intercept_read(fd, [&] { return ::syscall(SYS_read, fd, data, size); });
}

ssize_t shim_pread(int fd, void* data, size_t size, off_t offset) {
  return intercept_read(fd, [&] { return ::syscall(SYS_pread64, fd, data, size, offset); });
}

ssize_t shim_sendfile(int to, int from, off_t* offset, size_t size) {
  // What goes to a socket is in the page cache by then.
  const auto call = [&] { return ::syscall(SYS_sendfile, to, from, offset, size); };
  return path_of(to).starts_with("socket:") ? call() : intercept_read(from, call);
}

void* shim_opendir(const char* path) {
  static const auto real = reinterpret_cast<void* (*)(const char*)>(::dlsym(RTLD_NEXT, "opendir"));
  if (const int error = is_watched(path) ? interfere(path, Effect::Lists) : 0) {
    errno = error;
    return nullptr;
  }
  return real(path);
}

ssize_t shim_write(int fd, void* data, size_t size) {
  return shim_pwrite(fd, data, size, -1);
}

ssize_t shim_pwrite(int fd, void* data, size_t size, off_t offset) {
  const iovec part{data, size};
  return intercept_write(fd, &part, 1, offset);
}

ssize_t shim_pwritev(int fd, const iovec* parts, int count, off_t offset) {
  return intercept_write(fd, parts, count, offset);
}

int shim_ftruncate(int fd, off_t size) {
  return static_cast<int>(intercept(
      path_of(fd), Effect::Other, [&] { return ::syscall(SYS_ftruncate, fd, size); },
      [&](long) { record(Kind::Truncate, inode_of(fd), size); }));
}

int shim_fsync(int fd) {
  return intercept_sync(fd, Kind::Sync);
}

int shim_fdatasync(int fd) {
  return intercept_sync(fd, Kind::Sync);
}

int shim_syncfs(int fd) {
  return intercept_sync(fd, Kind::SyncAll);
}

int shim_rename(const char* from, const char* to) {
  return static_cast<int>(intercept(
      from, Effect::Other, [&] { return ::renameat(AT_FDCWD, from, AT_FDCWD, to); },
      [&](long) { record(Kind::Rename, 0, 0, from, to); }));
}

int shim_unlink(const char* path) {
  return static_cast<int>(intercept(
      path, Effect::Unlinks, [&] { return ::unlinkat(AT_FDCWD, path, 0); },
      [&](long) { record(Kind::Unlink, 0, 0, path); }));
}

int shim_mkdir(const char* path, mode_t mode) {
  const auto call = [&] { return ::mkdirat(AT_FDCWD, path, mode); };
  if (::access(path, F_OK) == 0) {
    return call();
  }
  return static_cast<int>(intercept(path, Effect::Grows, call, [&](long) {
    struct stat status {};
    ::stat(path, &status);
    record(Kind::MakeDirectory, status.st_ino, 0, path);
  }));
}

}  // namespace statecache::test
