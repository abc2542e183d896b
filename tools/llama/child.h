// A process that we started. It is killed when this is destroyed, or when the starting thread ends.
// For that thread alone.
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "statecache/error.h"

namespace statecache::proxy {

class Child {
 public:
  static Result<std::unique_ptr<Child>> start(const std::vector<std::string>& line);
  explicit Child(pid_t pid) : pid_(pid) {}
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }
  // How it ended, if it has.
  const std::optional<std::string>& outcome();

 private:
  pid_t pid_;
  std::optional<std::string> outcome_;
};

}  // namespace statecache::proxy
