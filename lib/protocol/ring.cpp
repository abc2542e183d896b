#include "protocol/ring.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "util/fail.h"

namespace statecache::protocol {

Result<util::UniqueFd> RingMemory::create() {
  util::UniqueFd fd(::memfd_create("statecache-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // With every page allocated now, a lack of memory is an error here and no signal later.
  if (!fd || ::fallocate(fd.get(), 0, 0, kRingBytes) != 0 ||
      ::fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return util::os_error(ErrorCode::Busy, "can't make a ring", errno);
  }
  return fd;
}

Result<RingMemory> RingMemory::map(int fd, Access access) {
  const int seals = ::fcntl(fd, F_GET_SEALS);
  struct stat status {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(fd, &status) != 0 ||
      static_cast<uint64_t>(status.st_size) != kRingBytes) {
    return util::fail(ErrorCode::Protocol, "the ring isn't sealed memory of {} bytes", kRingBytes);
  }
  const int protection = access == Access::Write ? PROT_READ | PROT_WRITE : PROT_READ;
  void* memory = ::mmap(nullptr, kRingBytes, protection, MAP_SHARED | MAP_POPULATE, fd, 0);
  if (memory == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr): the system's macro
    return util::os_error(ErrorCode::Busy, "can't map a ring", errno);
  }
  return RingMemory(memory);
}

void RingMemory::Unmap::operator()(std::byte* memory) const {
  ::munmap(memory, kRingBytes);
}

}  // namespace statecache::protocol
