// A process that we started. It is killed when this is destroyed, or when the starting thread ends.
// For that thread alone.
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "statecache/error.h"
#include "util/unique_fd.h"

namespace statecache::proxy {

class Child {
 public:
  // Its output goes to our standard error, with `line_prefix` before each line.
  static Result<std::unique_ptr<Child>> start(const std::vector<std::string>& line,
                                              const std::string& line_prefix);
  Child(pid_t pid, util::UniqueFd output, const std::string& line_prefix);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }
  // How it ended, if it has.
  const std::optional<std::string>& outcome();

 private:
  pid_t pid_;
  std::optional<std::string> outcome_;
  std::jthread copier_;
};

}  // namespace statecache::proxy
