#include "daemon/server/reactor.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/use_awaitable.hpp>

#include "util/log.h"
#include "util/text.h"

namespace statecache::daemon {
namespace {

using namespace std::chrono_literals;
using Stream = asio::posix::stream_descriptor;

constexpr auto kTickInterval = 100ms;
constexpr auto kStopGrace = 2s;
constexpr uint64_t kMaxSendBytes = 2 << 20;  // before other sockets get a turn
constexpr std::array<std::byte, 4096> kZeros{};

// A failed operation sets `error` instead of throwing.
auto into(boost::system::error_code& error) {
  return asio::redirect_error(asio::use_awaitable, error);
}

void log_exception(const std::exception_ptr& exception) {
  try {
    if (exception) {
      std::rethrow_exception(exception);
    }
  } catch (const std::exception& error) {
    log::error("a connection ended with an exception: {}", util::printable(error.what()));
  }
}

ssize_t send_with_descriptors(int socket, util::Bytes bytes, const std::vector<util::UniqueFd>& descriptors) {
  const size_t size = descriptors.size() * sizeof(int);
  std::vector<cmsghdr> control(CMSG_SPACE(size) / sizeof(cmsghdr) + 1);
  iovec part{const_cast<std::byte*>(bytes.data()), bytes.size()};
  const msghdr message{
      .msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = CMSG_SPACE(size)};
  control.front() = {.cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  auto* slot = reinterpret_cast<unsigned char*>(control.data()) + CMSG_LEN(0);
  for (const util::UniqueFd& descriptor : descriptors) {
    const int fd = descriptor.get();
    std::memcpy(std::exchange(slot, slot + sizeof fd), &fd, sizeof fd);
  }
  return ::sendmsg(socket, &message, MSG_NOSIGNAL);
}

void tune_tcp(int fd) {
  const int on = 1;
  const int idle_seconds = 60;
  ::setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  ::setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  ::setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &idle_seconds, sizeof idle_seconds);
}

}  // namespace

void Socket::note_progress(size_t bytes) {
  if (stall_timeout_ && (moved_bytes_ += bytes) >= kProgressBytes) {
    deadline_ = std::min(Clock::now() + *stall_timeout_, last_deadline_);
    moved_bytes_ = 0;
  }
}

awaitable<size_t> Socket::read_some(util::MutableBytes bytes) {
  if (tls_ != nullptr) {
    const size_t count = co_await read_some_tls(bytes);
    co_return count;
  }
  boost::system::error_code error;
  auto token = into(error);
  const asio::mutable_buffer buffer(bytes.data(), bytes.size());
  const size_t count = co_await stream_.async_read_some(buffer, token);
  co_return count;
}

awaitable<bool> Socket::read(util::MutableBytes bytes) {
  while (!bytes.empty()) {
    const size_t count = co_await read_some(bytes);
    if (count == 0) {
      co_return false;
    }
    note_progress(count);
    bytes = bytes.subspan(count);
  }
  co_return true;
}

awaitable<bool> Socket::write(util::Bytes bytes) {
  if (tls_ != nullptr) {
    const bool sent = co_await write_tls(bytes);
    co_return sent;
  }
  boost::system::error_code error;
  auto token = into(error);
  while (!bytes.empty() && !error) {
    const asio::const_buffer buffer(bytes.data(), bytes.size());
    const size_t count = co_await stream_.async_write_some(buffer, token);
    note_progress(count);
    bytes = bytes.subspan(count);
  }
  co_return !error;
}

awaitable<bool> Socket::wait_writable() {
  boost::system::error_code error;
  auto token = into(error);
  co_await stream_.async_wait(Stream::wait_write, token);
  co_return !error;
}

awaitable<bool> Socket::write(util::Bytes bytes, const std::vector<util::UniqueFd>& descriptors) {
  ssize_t count = descriptors.empty() ? 0 : send_with_descriptors(fd(), bytes, descriptors);
  while (count < 0) {
    if (errno != EAGAIN) {
      co_return false;
    }
    const bool ready = co_await wait_writable();
    if (!ready) {
      co_return false;
    }
    count = send_with_descriptors(fd(), bytes, descriptors);
  }
  bytes = bytes.subspan(count);
  const bool sent = co_await write(bytes);
  co_return sent;
}

awaitable<bool> Socket::send_file(int file, uint64_t offset, uint64_t bytes) {
  if (tls_ != nullptr) {
    const bool sent = co_await send_file_tls(file, offset, bytes);
    co_return sent;
  }
  auto position = static_cast<off_t>(offset);
  bool alive = true;
  while (alive && bytes > 0) {
    const ssize_t count = ::sendfile(fd(), file, &position, std::min(bytes, kMaxSendBytes));
    if (count == 0 || (count < 0 && errno != EAGAIN)) {
      break;
    }
    note_progress(std::max<ssize_t>(count, 0));
    bytes -= std::max<ssize_t>(count, 0);
    if (bytes > 0) {
      alive = co_await wait_writable();
    }
  }
  // If it was the socket that failed, so does this.
  while (alive && bytes > 0) {
    const util::Bytes zeros = std::span(kZeros).first(std::min<uint64_t>(bytes, kZeros.size()));
    bytes -= zeros.size();
    alive = co_await write(zeros);
  }
  co_return alive;
}

awaitable<void> run_on(asio::thread_pool& pool, const std::function<void()>& job) {
  std::exception_ptr exception;
  auto start = [&](auto resume) {
    asio::post(pool, [&, resume = std::move(resume)]() mutable {
      try {
        job();
      } catch (...) {
        exception = std::current_exception();
      }
      asio::post(std::move(resume));
    });
  };
  co_await asio::async_initiate<const asio::use_awaitable_t<>, void()>(start, asio::use_awaitable);
  if (exception) {
    std::rethrow_exception(exception);
  }
}

Reactor::Reactor() {
  asio::co_spawn(context_, watch_deadlines(), log_exception);
  thread_ = std::thread([this] { context_.run(); });
}

Reactor::~Reactor() {
  stop();
  thread_.join();
}

bool Reactor::is_responsive() const {
  return Clock::now() - last_tick_.load() < 10s;
}

awaitable<void> Reactor::watch_deadlines() {
  boost::system::error_code error;
  auto token = into(error);
  while (!stop_deadline_ || !sockets_.empty()) {
    const Clock::time_point now = Clock::now();
    last_tick_ = now;
    for (Socket* socket : sockets_) {
      if (std::min(socket->deadline_, stop_deadline_.value_or(Clock::time_point::max())) <= now) {
        ::shutdown(socket->fd(), SHUT_RDWR);
      }
    }
    tick_.expires_after(stop_deadline_ ? 5ms : kTickInterval);
    co_await tick_.async_wait(token);
  }
}

void Reactor::listen(const Listener& listener, std::function<void(util::UniqueFd)> accepted) {
  auto with_options = [is_tcp = !listener.is_unix(), accepted = std::move(accepted)](util::UniqueFd fd) {
    if (is_tcp) {
      tune_tcp(fd.get());
    }
    accepted(std::move(fd));
  };
  Stream stream(context_, ::fcntl(listener.fd(), F_DUPFD_CLOEXEC, 0));
  asio::post(context_, [this, stream = std::move(stream), with_options]() mutable {
    asio::co_spawn(context_, accept_all(listeners_.emplace_back(std::move(stream)), with_options),
                   log_exception);
  });
}

awaitable<void> Reactor::accept_all(Stream& listener, std::function<void(util::UniqueFd)> accepted) {
  boost::system::error_code error;
  auto token = into(error);
  asio::steady_timer pause(context_);
  bool is_short = false;
  while (listener.is_open()) {
    util::UniqueFd fd(::accept4(listener.native_handle(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    const int number = errno;
    if (fd) {
      is_short = false;
      accepted(std::move(fd));
    } else if (number != EAGAIN && number != ECONNABORTED) {
      if (!std::exchange(is_short, true)) {
        log::warning("can't accept connections just now: {}", std::generic_category().message(number));
      }
      pause.expires_after(50ms);
      co_await pause.async_wait(token);
      continue;
    }
    co_await listener.async_wait(Stream::wait_read, token);
  }
}

void Reactor::serve(util::UniqueFd fd, Handler handler) {
  asio::co_spawn(context_, run(std::move(fd), std::move(handler)), log_exception);
}

void Reactor::serve_all(std::span<const Listener> listeners, const Handler& handler) {
  for (const Listener& listener : listeners) {
    listen(listener, [this, handler](util::UniqueFd fd) { serve(std::move(fd), handler); });
  }
}

awaitable<void> Reactor::run(util::UniqueFd fd, Handler handler) {
  if (stop_deadline_) {
    co_return;
  }
  Socket socket(context_, std::move(fd));
  sockets_.insert(&socket);
  try {
    co_await handler(socket);
  } catch (...) {
    log_exception(std::current_exception());
  }
  sockets_.erase(&socket);
}

void Reactor::stop() {
  asio::post(context_, [this] {
    stop_deadline_ = stop_deadline_.value_or(Clock::now() + kStopGrace);
    for (Stream& listener : listeners_) {
      listener.close();
    }
    for (Socket* socket : sockets_) {
      ::shutdown(socket->fd(), SHUT_RD);
    }
    tick_.cancel();
  });
}

}  // namespace statecache::daemon
