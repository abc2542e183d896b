#include "llama/proxy/child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <utility>

#include "util/fail.h"
#include "util/text.h"

namespace statecache::proxy {

namespace {

constexpr size_t kMaxLineBytes = 64 << 10;
constexpr int kPollMs = 100;

// Until the output ends, or has gone quiet after a stop: the child's own children may keep it open.
void copy_lines(const std::stop_token& stop, const util::UniqueFd& output, const std::string& prefix) {
  std::string line;
  const auto flush = [&] {
    std::fputs((prefix + util::printable(std::exchange(line, "")) + "\n").c_str(), stderr);
  };
  while (true) {
    char piece[4096];
    pollfd watched{output.get(), POLLIN, 0};
    const bool is_quiet = ::poll(&watched, 1, kPollMs) <= 0;
    const ssize_t size = is_quiet ? 0 : ::read(output.get(), piece, sizeof piece);
    if (is_quiet ? stop.stop_requested() : size <= 0) {
      break;
    }
    for (const char next : std::string_view(piece, size)) {
      line.append(next == '\n' ? 0 : 1, next);
      if (next == '\n' || line.size() == kMaxLineBytes) {
        flush();
      }
    }
  }
  if (!line.empty()) {
    flush();
  }
}

}  // namespace

Child::Child(pid_t pid, util::UniqueFd output, const std::string& line_prefix)
    : pid_(pid), copier_(copy_lines, std::move(output), line_prefix) {}

Result<std::unique_ptr<Child>> Child::start(const std::vector<std::string>& line,
                                            const std::string& line_prefix) {
  std::vector<char*> arguments(line.size() + 1);
  for (size_t index = 0; index < line.size(); ++index) {
    arguments[index] = const_cast<char*>(line[index].c_str());
  }
  const auto failure = [&](int number) {
    return util::os_error(ErrorCode::InvalidArgument, "can't start " + util::quote(line.front()), number);
  };
  int ends[2];
  if (::pipe2(ends, O_CLOEXEC) != 0) {
    return failure(errno);
  }
  const util::UniqueFd report(ends[0]);
  util::UniqueFd reporter(ends[1]);
  if (::pipe2(ends, O_CLOEXEC) != 0) {
    return failure(errno);
  }
  util::UniqueFd output(ends[0]);
  const util::UniqueFd output_writer(ends[1]);
  const pid_t parent = ::getpid();
  const pid_t pid = ::fork();
  if (pid < 0) {
    return failure(errno);
  }
  if (pid == 0) {
    sigset_t none;
    ::sigemptyset(&none);
    ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::setpgid(0, 0);  // Ctrl-C must leave us the time to save its slots
    ::dup2(output_writer.get(), STDOUT_FILENO);
    ::dup2(output_writer.get(), STDERR_FILENO);
    // A client's connection must end when we close it.
    ::dup3(reporter.get(), 3, O_CLOEXEC);
    ::close_range(4, UINT_MAX, 0);
    if (::getppid() == parent) {
      ::execvp(arguments.front(), arguments.data());
    }
    const int number = errno;
    ::_exit(::write(3, &number, sizeof number) < 0 ? 126 : 127);
  }
  auto child = std::make_unique<Child>(pid, std::move(output), line_prefix);
  reporter.reset();
  if (int number = 0; ::read(report.get(), &number, sizeof number) > 0) {
    return failure(number);
  }
  return child;
}

Child::~Child() {
  // A server has nothing to save. The group has whatever a wrapper script started.
  if (!outcome()) {
    ::kill(-pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }
}

const std::optional<std::string>& Child::outcome() {
  if (int status = 0; !outcome_ && ::waitpid(pid_, &status, WNOHANG) == pid_) {
    outcome_ = WIFSIGNALED(status) ? fmt::format("it got signal {}", WTERMSIG(status))
                                   : fmt::format("it exited with status {}", WEXITSTATUS(status));
  }
  return outcome_;
}

}  // namespace statecache::proxy
