// A thread that moves messages, and the sockets that it serves.
//
// g++ 12 destroys some temporaries of a co_await expression twice. So each statement has one co_await, whose
// arguments are named beforehand.
#pragma once

#include <boost/asio/awaitable.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <functional>
#include <list>
#include <optional>
#include <set>
#include <thread>

#include "daemon/server/listener.h"
#include "tls/tls.h"
#include "util/bytes.h"

namespace statecache::daemon {

namespace asio = boost::asio;
using asio::awaitable;
using Clock = std::chrono::steady_clock;

// A connected socket, for its reactor's thread. Transfers give false once it has broken or expired.
class Socket {
 public:
  Socket(asio::io_context& context, util::UniqueFd fd) : stream_(context, fd.release()) {}

  int fd() { return stream_.native_handle(); }
  asio::posix::stream_descriptor& stream() { return stream_; }

  // At that time the reactor shuts the socket down, which ends any wait on it.
  void expire_at(Clock::time_point deadline) {
    deadline_ = deadline;
    stall_timeout_.reset();
  }
  void expire_after(Clock::duration time) { expire_at(Clock::now() + time); }
  void never_expire() { expire_at(Clock::time_point::max()); }
  // The time starts again whenever kProgressBytes have moved, for up to kMaxTransferTime.
  void expire_when_stalled(Clock::duration time) {
    expire_after(time);
    stall_timeout_ = time;
    moved_bytes_ = 0;
    last_deadline_ = deadline_ + kMaxTransferTime;
  }

  // Waits for the first byte. A peer that doesn't begin a handshake is told so in a plain frame.
  awaitable<bool> expect_tls();
  // Shakes hands. All that follows goes through TLS, and can't carry descriptors.
  awaitable<bool> start_tls(const protocol::TlsContext& context);

  awaitable<size_t> read_some(util::MutableBytes bytes);  // 0 at the end
  awaitable<bool> read(util::MutableBytes bytes);
  awaitable<bool> write(util::Bytes bytes);
  // The descriptors travel with the first byte.
  awaitable<bool> write(util::Bytes bytes, const std::vector<util::UniqueFd>& descriptors);
  // Gives zeros for what can't be read from the file, so that the stream stays in step.
  awaitable<bool> send_file(int file, uint64_t offset, uint64_t bytes);

 private:
  friend class Reactor;

  static constexpr size_t kProgressBytes = 4096;
  static constexpr std::chrono::hours kMaxTransferTime{1};

  void note_progress(size_t bytes);
  awaitable<bool> wait_writable();
  // With nothing to wait for, it still gives the other sockets a turn.
  awaitable<bool> pause(protocol::TlsSession::Wait wait);
  // Reads until the peer closes, since closing over unread bytes could destroy the last that were sent.
  awaitable<void> linger();
  awaitable<size_t> read_some_tls(util::MutableBytes bytes);
  awaitable<bool> write_tls(util::Bytes bytes);
  awaitable<bool> send_file_tls(int file, uint64_t offset, uint64_t bytes);

  std::unique_ptr<protocol::TlsSession> tls_;  // null without TLS
  asio::posix::stream_descriptor stream_;
  Clock::time_point deadline_ = Clock::time_point::max();
  std::optional<Clock::duration> stall_timeout_;
  Clock::time_point last_deadline_;
  size_t moved_bytes_ = 0;  // since the deadline was set
};

// Runs a job on the pool, and comes back to the calling thread. It passes on the job's exception.
awaitable<void> run_on(asio::thread_pool& pool, const std::function<void()>& job);

// Thread-safe.
class Reactor {
 public:
  using Handler = std::function<awaitable<void>(Socket&)>;

  Reactor();
  // Stops, and waits for every handler to return.
  ~Reactor();

  // Calls `accepted` on this thread for each connection. It borrows the listener.
  void listen(const Listener& listener, std::function<void(util::UniqueFd)> accepted);
  // Runs the handler on this thread, and then closes the socket.
  void serve(util::UniqueFd fd, Handler handler);
  // Does both, for every connection to those listeners.
  void serve_all(std::span<const Listener> listeners, const Handler& handler);
  // Ends accepting and reading. Replies that are under way get a moment to finish.
  void stop();

  // Whether the thread has run lately.
  bool is_responsive() const;

 private:
  awaitable<void> accept_all(asio::posix::stream_descriptor& listener,
                             std::function<void(util::UniqueFd)> accepted);
  awaitable<void> run(util::UniqueFd fd, Handler handler);
  awaitable<void> watch_deadlines();

  asio::io_context context_{1};
  asio::steady_timer tick_{context_};
  std::atomic<Clock::time_point> last_tick_ = Clock::now();
  // For its own thread.
  std::list<asio::posix::stream_descriptor> listeners_;
  std::set<Socket*> sockets_;
  std::optional<Clock::time_point> stop_deadline_;
  std::thread thread_;
};

}  // namespace statecache::daemon
