// Listening sockets. Each is for one thread at a time.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "statecache/error.h"
#include "util/unique_fd.h"

namespace statecache::daemon {

class Listener {
 public:
  // Fails if a daemon answers at that path, or something other than a socket lies there.
  static Status check_path_is_free(const std::string& path);
  // Replaces a stale socket. `group` is a name or a number; empty for the process's own.
  static Result<Listener> on_path(const std::string& path, uint32_t mode, const std::string& group);
  static Result<Listener> on_tcp(const std::string& address);
  // One that the service manager opened, and goes on owning.
  static Result<Listener> inherit(util::UniqueFd fd);

  Listener(Listener&&) noexcept = default;
  Listener& operator=(Listener&&) = delete;
  // Removes the socket file that it made.
  ~Listener();

  int fd() const { return fd_.get(); }
  bool is_unix() const { return is_unix_; }
  const std::string& address() const { return address_; }  // a path, or host:port with the real port

 private:
  Listener() = default;

  util::UniqueFd fd_;
  std::string address_;
  bool is_unix_ = false;
  ino_t own_inode_ = 0;
};

// Creates a directory for this user alone, or checks that it is one.
Status make_private_dir(const std::string& path);

}  // namespace statecache::daemon
