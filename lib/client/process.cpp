#include "client/process.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <unordered_set>

#include "util/unique_fd.h"

namespace statecache::client {
namespace {

constinit std::mutex process_mutex;
constinit std::atomic<uint64_t> generation = 1;
// Never freed, since a client may be destroyed after this file's statics.
constinit std::unordered_set<int>* open_fds = nullptr;

void enter_child() {
  if (open_fds != nullptr) {
    for (const int fd : *open_fds) {
      ::close(fd);
    }
    open_fds->clear();
  }
  ++generation;
  process_mutex.unlock();
}

[[maybe_unused]] const int kForkHandlers =
    ::pthread_atfork([] { process_mutex.lock(); }, [] { process_mutex.unlock(); }, enter_child);

}  // namespace

uint64_t process_generation() {
  return generation.load(std::memory_order_relaxed);
}

std::unique_lock<std::mutex> lock_process() {
  return std::unique_lock(process_mutex);
}

ProcessFd::ProcessFd(int fd) : generation_(process_generation()) {
  util::UniqueFd owned(fd);
  if (owned) {
    const auto lock = lock_process();
    if (open_fds == nullptr) {
      open_fds = new std::unordered_set<int>();
    }
    open_fds->insert(fd);
    fd_ = owned.release();
  }
}

ProcessFd::~ProcessFd() {
  const util::UniqueFd owned(get());
  if (owned) {
    const auto lock = lock_process();
    open_fds->erase(owned.get());
  }
}

std::jthread start_thread(std::function<void()> body) {
  sigset_t blocked;
  sigset_t previous;
  ::sigfillset(&blocked);
  // A fault in a callback should still reach the host's crash handler.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) {
    ::sigdelset(&blocked, fault);
  }
  ::pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  std::jthread thread;
  try {
    thread = std::jthread(std::move(body));
  } catch (const std::exception&) {
    thread = {};
  }
  ::pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return thread;
}

}  // namespace statecache::client
