#include "remote/s3/subprocess.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <thread>

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "util/unique_fd.h"

namespace statecache::s3 {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kTick{10};
constexpr std::chrono::seconds kMaxKillWait{1};

// Owns a child that leads a process group, and kills the group unless the child has ended.
class Child {
 public:
  explicit Child(pid_t pid) : pid_(pid) {}
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (has_ended()) {
      return;
    }
    ::kill(-pid_, SIGKILL);
    for (const auto deadline = Clock::now() + kMaxKillWait; !has_ended() && Clock::now() < deadline;) {
      std::this_thread::sleep_for(kTick);
    }
  }

  // If SIGCHLD is ignored, the wait fails once it has ended, and it counts as a success.
  bool has_ended() {
    has_ended_ = has_ended_ || ::waitpid(pid_, &status_, WNOHANG) != 0;
    return has_ended_;
  }

  Status outcome() const {
    if (WIFSIGNALED(status_)) {
      return util::fail(ErrorCode::Unavailable, "it was ended by signal {}", WTERMSIG(status_));
    }
    if (const int code = WEXITSTATUS(status_); code != 0) {
      return util::fail(ErrorCode::Unavailable, "it exited with {}{}", code,
                        code == 127 ? ", so the program wasn't found" : "; run it yourself to see why");
    }
    return {};
  }

 private:
  const pid_t pid_;
  int status_ = 0;
  bool has_ended_ = false;
};

Result<pid_t> spawn(const std::string& command, int output) {
  posix_spawn_file_actions_t files;
  posix_spawnattr_t attributes;
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawnattr_init(&attributes);
  // The daemon blocks and ignores signals, which a child would inherit.
  sigset_t none;
  sigset_t all;
  ::sigemptyset(&none);
  ::sigfillset(&all);
  int failure = 0;
  for (const int result :
       {::posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO),
        ::posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0),
        ::posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0),
        ::posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1),
        ::posix_spawnattr_setsigmask(&attributes, &none), ::posix_spawnattr_setsigdefault(&attributes, &all),
        ::posix_spawnattr_setflags(&attributes,
                                   POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF)}) {
    failure = failure != 0 ? failure : result;
  }
  std::array<std::string, 3> words = {"sh", "-c", command};
  const std::array<char*, 4> arguments = {words[0].data(), words[1].data(), words[2].data(), nullptr};
  pid_t pid = 0;
  if (failure == 0) {
    failure = ::posix_spawn(&pid, "/bin/sh", &files, &attributes, arguments.data(), environ);
  }
  ::posix_spawn_file_actions_destroy(&files);
  ::posix_spawnattr_destroy(&attributes);
  if (failure != 0) {
    return util::os_error(ErrorCode::Unavailable, "can't run /bin/sh", failure);
  }
  return pid;
}

}  // namespace

Result<std::string> output_of(const std::string& command, uint64_t max_bytes, std::chrono::seconds timeout,
                              const std::atomic<bool>& stopping) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
    return util::os_error(ErrorCode::Unavailable, "can't make a pipe", errno);
  }
  // Our own writing end stays open, so the child's exit is the only end that counts. An agent that it leaves
  // behind may keep the pipe for ever.
  const util::UniqueFd reading(ends[0]);
  const util::UniqueFd writing(ends[1]);
  SC_ASSIGN(const pid_t pid, spawn(command, writing.get()));
  Child child(pid);

  std::string output;
  for (const auto deadline = Clock::now() + timeout; !stopping && Clock::now() < deadline;) {
    const bool has_ended = child.has_ended();
    pollfd readable{reading.get(), POLLIN, 0};
    const int ready = ::poll(&readable, 1, has_ended ? 0 : static_cast<int>(kTick.count()));
    if (ready == 0 && has_ended) {
      SC_TRY(child.outcome());
      return output;
    }
    std::array<char, 4096> chunk{};
    const ssize_t count = ready > 0 ? ::read(reading.get(), chunk.data(), chunk.size()) : 0;
    output.append(chunk.data(), std::max<ssize_t>(count, 0));
    if (output.size() > max_bytes) {
      return util::fail(ErrorCode::Unavailable, "it printed more than the limit of {}",
                        util::format_bytes(max_bytes));
    }
  }
  if (stopping) {
    return Error{ErrorCode::Busy, "the daemon is stopping"};
  }
  return util::fail(ErrorCode::Unavailable, "it didn't end within {} s", timeout.count());
}

}  // namespace statecache::s3
