// A real file system that can fill up: a tmpfs, in a mount namespace that ends with this process.
#pragma once

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>

#include <filesystem>
#include <string>

#include "util/unique_fd.h"

namespace statecache::test {

class SmallFileSystem {
 public:
  SmallFileSystem(std::string path, const std::string& size) : path_(std::move(path)) {
    std::filesystem::create_directories(path_);
    is_mounted_ = ::unshare(CLONE_NEWNS) == 0 &&
                  ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
                  ::mount("tmpfs", path_.c_str(), "tmpfs", 0, ("size=" + size).c_str()) == 0;
  }
  SmallFileSystem(const SmallFileSystem&) = delete;
  SmallFileSystem& operator=(const SmallFileSystem&) = delete;
  ~SmallFileSystem() { ::umount2(path_.c_str(), MNT_DETACH); }

  // Only root can mount one.
  bool is_mounted() const { return is_mounted_; }

  void fill() const {
    const util::UniqueFd file(::open(filler().c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
    for (const std::string page(4096, 'x'); ::write(file.get(), page.data(), page.size()) > 0;) {
    }
  }
  void free() const { std::filesystem::remove(filler()); }

 private:
  std::string filler() const { return path_ + "/lost+found"; }

  const std::string path_;
  bool is_mounted_ = false;
};

}  // namespace statecache::test
