#include "support/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <map>
#include <stdexcept>
#include <thread>

namespace statecache::test {
namespace {

constexpr int kCannotRun = 127;
constexpr int kThrew = 99;

std::vector<std::string> child_environment(const std::string& home, const std::vector<std::string>& extra) {
  std::map<std::string, std::string> entries;
  const auto set = [&](const std::string& entry) { entries[entry.substr(0, entry.find('='))] = entry; };
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (!text.starts_with("STATECACHE_") && !text.starts_with("XDG_") &&
        !text.starts_with("NOTIFY_SOCKET=")) {
      set(*entry);
    }
  }
  set("HOME=" + home);
  set("XDG_RUNTIME_DIR=" + home);
  for (const std::string& entry : extra) {
    set(entry);
  }
  std::vector<std::string> result;
  result.reserve(entries.size());
  for (const auto& [name, entry] : entries) {
    result.push_back(entry);
  }
  return result;
}

std::vector<char*> c_strings(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) {
    pointers.push_back(text.data());
  }
  pointers.push_back(nullptr);
  return pointers;
}

pid_t fork_bound_child() {
  const pid_t pid = ::fork();
  if (pid < 0) {
    throw std::system_error(errno, std::generic_category(), "fork");
  }
  if (pid == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  }
  return pid;
}

std::optional<int> reap(pid_t pid, int flags) {
  int status = 0;
  if (::waitpid(pid, &status, flags) != pid) {
    return std::nullopt;
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace

std::string program_path(std::string_view name) {
  return STATECACHE_BIN_DIR "/" + std::string(name);
}

Process::Process(std::vector<std::string> arguments, const ProcessOptions& options) : name_(arguments.at(0)) {
  if (name_.starts_with('/') && ::access(name_.c_str(), X_OK) != 0) {
    throw std::system_error(errno, std::generic_category(), "can't run " + name_);
  }
  const std::string streams[] = {dir_.path("in"), dir_.path("out"), dir_.path("err")};
  write_file(streams[STDIN_FILENO], options.input);
  write_file(streams[STDOUT_FILENO], "");
  write_file(streams[STDERR_FILENO], "");
  std::vector<std::string> environment = child_environment(dir_.path(), options.environment);
  const std::vector<char*> argv = c_strings(arguments);
  const std::vector<char*> envp = c_strings(environment);
  pid_ = fork_bound_child();
  if (pid_ == 0) {
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
      ::dup2(::open(streams[stream].c_str(), O_RDWR | O_CLOEXEC), stream);
    }
    ::execvpe(argv[0], argv.data(), envp.data());
    ::_exit(kCannotRun);
  }
}

Process::~Process() {
  if (is_running()) {
    ::kill(pid_, SIGKILL);
    reap(pid_, 0);
  }
}

bool Process::is_running() {
  if (!status_) {
    status_ = reap(pid_, WNOHANG);
  }
  return !status_;
}

void Process::signal(int number) {
  if (is_running()) {
    ::kill(pid_, number);
  }
}

ProcessResult Process::wait(std::chrono::milliseconds limit) {
  if (!eventually([&] { return !is_running(); }, limit)) {
    throw std::runtime_error(name_ + " didn't end in time; it said: " + errors());
  }
  return {status_.value_or(0), read_file(dir_.path("out")), errors()};
}

std::string Process::errors() const {
  return read_file(dir_.path("err"));
}

ProcessResult run_program(std::vector<std::string> arguments, const ProcessOptions& options,
                          std::chrono::milliseconds limit) {
  return Process(std::move(arguments), options).wait(limit);
}

int run_in_child(const std::function<int()>& body) {
  const pid_t pid = fork_bound_child();
  if (pid == 0) {
    try {
      ::_exit(body());
    } catch (const std::exception& exception) {
      std::fprintf(stderr, "in the child: %s\n", exception.what());
      ::_exit(kThrew);
    }
  }
  std::optional<int> status;
  if (!eventually([&] { return (status = reap(pid, WNOHANG)).has_value(); })) {
    ::kill(pid, SIGKILL);
    reap(pid, 0);
    throw std::runtime_error("the child didn't end in time");
  }
  return status.value_or(0);
}

bool eventually(const std::function<bool()>& condition, std::chrono::milliseconds limit) {
  const auto end = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() >= end) {
      return false;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace statecache::test
