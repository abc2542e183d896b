// The test's end of the shim. Failures throw.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include "faults/shim.h"
#include "protocol/address.h"
#include "store/support.h"
#include "util/unique_fd.h"

namespace statecache::test {

// `./dev test faults --long` sets it.
inline bool is_long_run() {
  return !protocol::environment("FAULTS_LONG").empty();
}

inline uint64_t fault_seed() {
  const std::string seed = protocol::environment("FAULTS_SEED");
  return seed.empty() ? 1 : std::stoull(seed);
}

class FaultyDisk {
 public:
  // From the daemon's next start on.
  explicit FaultyDisk(Daemon& daemon, bool traced = false) {
    const std::string path = dir_.path("control");
    write_file(path, std::string(sizeof(ShimControl), '\0'));
    const util::UniqueFd file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
    control_ = static_cast<ShimControl*>(
        ::mmap(nullptr, sizeof(ShimControl), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0));
    std::filesystem::create_directories(daemon.data_dir());
    daemon.options().environment = {"LD_PRELOAD=" FAULT_SHIM, "FAULT_CONTROL=" + path,
                                    "FAULT_DIR=" + daemon.data_dir()};
    if (traced) {
      daemon.options().environment.push_back("FAULT_TRACE=" + dir_.path("trace"));
    }
  }
  FaultyDisk(const FaultyDisk&) = delete;
  FaultyDisk& operator=(const FaultyDisk&) = delete;
  ~FaultyDisk() { ::munmap(control_, sizeof(ShimControl)); }

  ShimControl* operator->() const { return control_; }

  // Of the daemon that has just ended.
  std::string take_trace() const {
    const uint64_t bytes = control_->trace_bytes.exchange(0);
    return bytes == 0 ? "" : read_file(dir_.path("trace")).substr(0, bytes);
  }

 private:
  TempDir dir_;
  ShimControl* control_ = nullptr;
};

}  // namespace statecache::test
