#include "llama/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "util/fail.h"
#include "util/text.h"
#include "util/unique_fd.h"

namespace statecache::proxy {

Result<std::unique_ptr<Child>> Child::start(const std::vector<std::string>& line) {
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
    ::dup2(STDERR_FILENO, STDOUT_FILENO);
    // A client's connection must end when we close it.
    ::dup3(reporter.get(), 3, O_CLOEXEC);
    ::close_range(4, UINT_MAX, 0);
    if (::getppid() == parent) {
      ::execvp(arguments.front(), arguments.data());
    }
    const int number = errno;
    ::_exit(::write(3, &number, sizeof number) < 0 ? 126 : 127);
  }
  auto child = std::make_unique<Child>(pid);
  reporter.reset();
  if (int number = 0; ::read(report.get(), &number, sizeof number) > 0) {
    return failure(number);
  }
  return child;
}

Child::~Child() {
  // A server has nothing to save.
  if (!outcome()) {
    ::kill(pid_, SIGKILL);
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
