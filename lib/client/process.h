// Keeps the library harmless to the process that hosts it: forks, threads and exceptions.
#pragma once

#include <cxxabi.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include "util/fail.h"
#include "util/text.h"

namespace statecache::client {

// Differs between a parent and its child, so that an object can tell which process made it.
uint64_t process_generation();

// The one lock of the library's shared state. fork() takes it too, so a child never finds it held.
// Hold it only briefly, and never across I/O or the making or closing of a ProcessFd.
std::unique_lock<std::mutex> lock_process();

// Owns a descriptor that a forked child doesn't inherit: there it is closed at once and reads as -1.
// Otherwise a child would keep its parent's connections, and so its leases and puts, alive.
class ProcessFd {
 public:
  ProcessFd() = default;
  explicit ProcessFd(int fd);
  ProcessFd(ProcessFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), generation_(other.generation_) {}
  ProcessFd& operator=(ProcessFd&& other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(generation_, other.generation_);
    return *this;
  }
  ~ProcessFd();

  int get() const { return generation_ == process_generation() ? fd_ : -1; }

 private:
  int fd_ = -1;
  uint64_t generation_ = 0;
};

// A thread that takes none of the host's signals. Not joinable if the system has no thread to give.
std::jthread start_thread(std::function<void()> body);

// Runs a function that returns a Result, and turns an exception, such as a callback's, into an error.
template <class Function>
auto without_exceptions(const Function& function) -> decltype(function()) {
  try {
    return function();
#if defined(__GLIBCXX__)
  } catch (const abi::__forced_unwind&) {
    throw;  // pthread_exit, which aborts the process if it is swallowed
#endif
  } catch (const std::bad_alloc&) {
    return Error{ErrorCode::Internal, "out of memory"};
  } catch (const std::exception& exception) {
    return util::fail(ErrorCode::Internal, "an exception ended the call: {}",
                      util::printable(exception.what()));
  } catch (...) {
    return util::fail(ErrorCode::Internal, "an exception ended the call");
  }
}

}  // namespace statecache::client
