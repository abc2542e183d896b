// Runs programs for tests. Failures throw. Each object is for one thread at a time.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/files.h"

namespace statecache::test {

constexpr std::chrono::seconds kPatience{60};  // generous, so that a busy machine fails no test

// The path of one of the project's programs, such as "statecached".
std::string program_path(std::string_view name);

struct ProcessOptions {
  // NAME=value entries, on top of the test's own environment. STATECACHE_* variables are dropped from that,
  // and HOME and the XDG directories point to a temporary one, so that no default reaches a real daemon.
  std::vector<std::string> environment;
  std::string input;  // its standard input
};

struct ProcessResult {
  int status = 0;  // the exit status, or 128 plus the signal that ended it
  std::string out;
  std::string err;
};

// A running program. It is killed when this is destroyed, or when the thread that started it ends.
class Process {
 public:
  explicit Process(std::vector<std::string> arguments, const ProcessOptions& options = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  bool is_running();
  void signal(int number);
  ProcessResult wait(std::chrono::milliseconds limit = kPatience);
  std::string errors() const;  // standard error so far

 private:
  TempDir dir_;
  std::string name_;
  pid_t pid_ = -1;
  std::optional<int> status_;
};

ProcessResult run_program(std::vector<std::string> arguments, const ProcessOptions& options = {},
                          std::chrono::milliseconds limit = kPatience);

// Runs a function in a forked child, and gives the status as in ProcessResult. An exception gives 99.
int run_in_child(const std::function<int()>& body);

// Polls until the condition holds. False if it still doesn't at the limit.
bool eventually(const std::function<bool()>& condition, std::chrono::milliseconds limit = kPatience);

}  // namespace statecache::test
