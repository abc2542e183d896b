// A Socket's transfers once it has a TLS session. Asio does the waiting. Its own ssl::stream isn't used,
// since that takes a system call and a handler for each record of 16 KiB.
#include <sys/socket.h>
#include <unistd.h>

#include <boost/asio/post.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/use_awaitable.hpp>

#include "daemon/server/reactor.h"
#include "protocol/frame.h"
#include "util/fail.h"
#include "util/log.h"

namespace statecache::daemon {
namespace {

using Stream = asio::posix::stream_descriptor;
using Wait = protocol::TlsSession::Wait;

constexpr size_t kFileChunkBytes = 2 * protocol::TlsSession::kBufferBytes;
constexpr char kHandshakeRecord = 22;

// Zeros stand for what can't be read, as with sendfile.
void read_or_zero(int file, uint64_t offset, util::MutableBytes bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::pread(file, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count <= 0) {
      std::ranges::fill(bytes, std::byte{});
      return;
    }
    offset += count;
    bytes = bytes.subspan(count);
  }
}

}  // namespace

awaitable<bool> Socket::pause(Wait wait) {
  boost::system::error_code error;
  auto token = asio::redirect_error(asio::use_awaitable, error);
  if (wait == Wait::Nothing) {
    const auto executor = stream_.get_executor();
    co_await asio::post(executor, asio::use_awaitable);
  } else {
    const Stream::wait_type type = wait == Wait::Readable ? Stream::wait_read : Stream::wait_write;
    co_await stream_.async_wait(type, token);
  }
  co_return !error;
}

awaitable<void> Socket::linger() {
  ::shutdown(fd(), SHUT_WR);
  std::array<std::byte, 1024> ignored{};
  for (size_t count = 1; count > 0;) {
    count = co_await read_some(ignored);
  }
}

awaitable<bool> Socket::expect_tls() {
  char first = 0;
  ssize_t count = 0;
  while ((count = ::recv(fd(), &first, 1, MSG_PEEK)) < 0 && errno == EAGAIN) {
    const bool open = co_await pause(Wait::Readable);
    if (!open) {
      co_return false;
    }
  }
  if (count <= 0 || first == kHandshakeRecord) {
    co_return count > 0;
  }
  const protocol::Failure failure{ErrorCode::Refused,
                                  "the daemon's port speaks TLS; connect to tls://HOST:PORT"};
  const std::string frame = protocol::make_frame(failure, 0);
  const util::Bytes bytes = util::as_bytes(frame);
  co_await write(bytes);
  co_await linger();
  co_return false;
}

awaitable<bool> Socket::start_tls(const protocol::TlsContext& context) {
  auto session = protocol::TlsSession::as_server(context);
  if (!session) {
    log::error("TLS failed: {}", session.error().message);
    co_return false;
  }
  for (bool open = true; open;) {
    const auto step = (*session)->handshake(fd());
    if (!step) {
      // The client is told why, and anyone who can reach the port could fill the log.
      log::debug("TLS with a client failed: {}", step.error().message);
      co_await linger();
      break;
    }
    if (step->wait == Wait::Nothing) {
      tls_ = *std::move(session);
      break;
    }
    open = co_await pause(step->wait);
  }
  co_return tls_ != nullptr;
}

awaitable<size_t> Socket::read_some_tls(util::MutableBytes bytes) {
  for (Wait wait = Wait::Nothing;;) {
    const bool open = co_await pause(wait);
    if (!open) {
      co_return 0;
    }
    const auto step = tls_->read(fd(), bytes);
    if (!step || step->bytes > 0) {
      co_return step ? step->bytes : 0;
    }
    wait = step->wait;
  }
}

awaitable<bool> Socket::write_tls(util::Bytes bytes) {
  for (bool open = true; open;) {
    const bool is_flush = bytes.empty();
    const auto step = is_flush ? tls_->flush(fd()) : tls_->write(fd(), bytes);
    if (!step || (is_flush && step->wait == Wait::Nothing)) {
      co_return step.has_value();
    }
    note_progress(step->bytes);
    bytes = bytes.subspan(step->bytes);
    if (is_flush || !bytes.empty()) {
      open = co_await pause(step->wait);
    }
  }
  co_return false;
}

awaitable<bool> Socket::send_file_tls(int file, uint64_t offset, uint64_t bytes) {
  const size_t size = std::min<uint64_t>(bytes, kFileChunkBytes);
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(size);
  bool open = true;
  while (open && bytes > 0) {
    const util::MutableBytes chunk(memory.get(), std::min<uint64_t>(bytes, size));
    read_or_zero(file, offset, chunk);
    offset += chunk.size();
    bytes -= chunk.size();
    open = co_await write_tls(chunk);
  }
  co_return open;
}

}  // namespace statecache::daemon
