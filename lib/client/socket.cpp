#include "client/socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstring>

#include "protocol/frame.h"
#include "util/try.h"

namespace statecache::client {
namespace {

using Wait = protocol::TlsSession::Wait;

void take_fds(msghdr& message, PassedFds& passed) {
  passed.truncated |= (message.msg_flags & MSG_CTRUNC) != 0;
  for (cmsghdr* part = CMSG_FIRSTHDR(&message); part != nullptr; part = CMSG_NXTHDR(&message, part)) {
    if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS) {
      continue;
    }
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= part->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(part) + at, sizeof fd);
      passed.fds.emplace_back(fd);
    }
  }
}

}  // namespace

bool wait_for(int fd, short events, const Deadline& deadline) {
  pollfd request{.fd = fd, .events = events};
  while (!deadline.passed()) {
    if (::poll(&request, 1, static_cast<int>(deadline.left().count())) > 0) {
      return true;
    }
  }
  return false;
}

Status Socket::await_retry(short events, const Deadline& deadline) const {
  const int number = errno;
  if (number != EAGAIN && number != EINTR) {
    return util::os_error(ErrorCode::Unavailable, fmt::format("the connection to {} broke", name_), number);
  }
  if (!wait_for(fd_.get(), events, deadline)) {
    return deadline.error(fmt::format("waiting for {}", name_));
  }
  return {};
}

Status Socket::await_step(const Result<protocol::TlsSession::Step>& step, const Deadline& deadline) const {
  if (!step) {
    return util::fail(step.error().code, "TLS with {} failed: {}", name_, step.error().message);
  }
  if (step->wait != Wait::Nothing &&
      !wait_for(fd_.get(), step->wait == Wait::Readable ? POLLIN : POLLOUT, deadline)) {
    return deadline.error(fmt::format("waiting for {}", name_));
  }
  return {};
}

Status Socket::check_answers_in_tls() const {
  struct {
    protocol::FrameHeader header{.magic = 0};
    std::array<std::byte, 512> message{};
  } frame;
  if (::recv(fd_.get(), &frame, sizeof frame, MSG_PEEK) <= 0 || frame.header.magic != protocol::kFrameMagic) {
    return {};
  }
  // A full daemon sends a Failure before any handshake. Its text is unauthenticated, so it isn't passed on.
  const size_t size = std::min<size_t>(frame.header.message_bytes, frame.message.size());
  if (const auto failure = protocol::decode<protocol::Failure>(std::span(frame.message).first(size));
      failure && failure->code == ErrorCode::Busy) {
    return util::fail(ErrorCode::Busy, "{} has reached its limit of connections", name_);
  }
  return util::fail(ErrorCode::Protocol,
                    "{} doesn't speak TLS; give it a tls_certificate, or connect with tcp://", name_);
}

Status Socket::start_tls(std::unique_ptr<protocol::TlsSession> session, const Deadline& deadline) {
  tls_ = std::move(session);
  for (bool is_first = true;; is_first = false) {
    const auto step = tls_->handshake(fd_.get());
    if (const Status ready = await_step(step, deadline); !ready) {
      return step ? deadline.error(fmt::format("waiting for the TLS handshake with {}", name_)) : ready;
    }
    if (step->wait == Wait::Nothing) {
      return {};
    }
    if (is_first) {
      SC_TRY(check_answers_in_tls());
    }
  }
}

Status Socket::send_tls(util::Bytes head, util::Bytes tail, const Deadline& deadline) {
  for (util::Bytes bytes : {head, tail}) {
    while (!bytes.empty()) {
      const auto step = tls_->write(fd_.get(), bytes);
      SC_TRY(await_step(step, deadline));
      bytes = bytes.subspan(step->bytes);
    }
  }
  while (true) {
    const auto step = tls_->flush(fd_.get());
    SC_TRY(await_step(step, deadline));
    if (step->wait == Wait::Nothing) {
      return {};
    }
  }
}

Result<size_t> Socket::receive_some_tls(util::MutableBytes bytes, const Deadline& deadline) {
  while (true) {
    const auto step = tls_->read(fd_.get(), bytes);
    SC_TRY(await_step(step, deadline));
    if (step->bytes > 0) {
      return step->bytes;
    }
  }
}

Status Socket::send(util::Bytes head, util::Bytes tail, const Deadline& deadline) {
  if (tls_ != nullptr) {
    return send_tls(head, tail, deadline);
  }
  while (!head.empty() || !tail.empty()) {
    std::array parts{iovec{const_cast<std::byte*>(head.data()), head.size()},
                     iovec{const_cast<std::byte*>(tail.data()), tail.size()}};
    const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    const ssize_t sent = ::sendmsg(fd_.get(), &message, MSG_NOSIGNAL);
    if (sent < 0) {
      SC_TRY(await_retry(POLLOUT, deadline));
      continue;
    }
    const size_t of_head = std::min(head.size(), static_cast<size_t>(sent));
    head = head.subspan(of_head);
    tail = tail.subspan(static_cast<size_t>(sent) - of_head);
  }
  return {};
}

Result<size_t> Socket::receive_some(util::MutableBytes bytes, const Deadline& deadline, PassedFds* passed) {
  if (tls_ != nullptr) {
    return receive_some_tls(bytes, deadline);
  }
  alignas(cmsghdr) std::array<char, CMSG_SPACE(protocol::kMaxBatchFiles * sizeof(int))> control{};
  while (true) {
    iovec part{bytes.data(), bytes.size()};
    msghdr message{.msg_iov = &part, .msg_iovlen = 1};
    if (passed != nullptr) {
      message.msg_control = control.data();
      message.msg_controllen = control.size();
    }
    const ssize_t received = ::recvmsg(fd_.get(), &message, MSG_CMSG_CLOEXEC);
    if (received == 0) {
      return util::fail(ErrorCode::Unavailable, "{} closed the connection", name_);
    }
    if (received > 0) {
      if (passed != nullptr) {
        take_fds(message, *passed);
      }
      return static_cast<size_t>(received);
    }
    SC_TRY(await_retry(POLLIN, deadline));
  }
}

Status Socket::receive(util::MutableBytes bytes, const Deadline& deadline, PassedFds* passed) {
  while (!bytes.empty()) {
    SC_ASSIGN(const size_t received, receive_some(bytes, deadline, passed));
    bytes = bytes.subspan(received);
  }
  return {};
}

bool Socket::is_quiet() const {
  std::byte next{};
  return ::recv(fd_.get(), &next, 1, MSG_PEEK) < 0 && (errno == EAGAIN || errno == EINTR) &&
         (tls_ == nullptr || !tls_->has_input());
}

}  // namespace statecache::client
