// Frames over a blocking Unix socket, without the client library's care. Failures throw.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>
#include <optional>
#include <string>

#include "protocol/frame.h"
#include "support/must.h"
#include "support/process.h"
#include "util/unique_fd.h"

namespace statecache::test {

class RawSocket {
 public:
  struct Frame {
    protocol::FrameHeader header;
    std::string message;
    std::string payload;

    template <class Message>
    Message as() const {
      if (header.type != Message::kType) {
        throw std::runtime_error("the frame isn't a " + std::string(Message::kName) + ": " + message);
      }
      return must(protocol::decode<Message>(util::as_bytes(message)));
    }
  };

  static RawSocket connect(const std::string& path) { return open(path, ::connect); }
  static RawSocket listen(const std::string& path, int backlog) {
    RawSocket listener = open(path, ::bind);
    ::listen(listener.fd_.get(), backlog);
    return listener;
  }

  // Nothing once the listener is shut down.
  std::optional<RawSocket> accept() const {
    const int fd = ::accept4(fd_.get(), nullptr, nullptr, SOCK_CLOEXEC);
    return fd < 0 ? std::nullopt : std::optional(RawSocket(fd));
  }
  void shut_down() const { ::shutdown(fd_.get(), SHUT_RDWR); }

  // A peer that has gone is no error here.
  void send(std::string bytes, int passed_fd = -1) const {
    iovec part{bytes.data(), bytes.size()};
    msghdr message{.msg_iov = &part, .msg_iovlen = 1};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof passed_fd)] = {};
    if (passed_fd >= 0) {
      message.msg_control = control;
      message.msg_controllen = sizeof control;
      cmsghdr* rights = CMSG_FIRSTHDR(&message);
      *rights = {.cmsg_len = CMSG_LEN(sizeof passed_fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
      std::memcpy(CMSG_DATA(rights), &passed_fd, sizeof passed_fd);
    }
    ::sendmsg(fd_.get(), &message, MSG_NOSIGNAL);
  }

  // Nothing at the end of the stream.
  std::optional<Frame> receive() const {
    Frame frame;
    if (::recv(fd_.get(), &frame.header, sizeof frame.header, MSG_WAITALL) != sizeof frame.header) {
      return std::nullopt;
    }
    frame.message.resize(frame.header.message_bytes);
    ::recv(fd_.get(), frame.message.data(), frame.message.size(), MSG_WAITALL);
    frame.payload.resize(frame.header.payload_bytes);
    if (!frame.payload.empty()) {
      ::recv(fd_.get(), frame.payload.data(), frame.payload.size(), MSG_WAITALL);
    }
    return frame;
  }

  template <class Request>
  Frame call(const Request& request) const {
    send(protocol::make_frame(request, 1));
    return receive().value();
  }

 private:
  explicit RawSocket(int fd) : fd_(fd) {
    const timeval limit{kPatience.count(), 0};
    ::setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  }

  static RawSocket open(const std::string& path, int (*attach)(int, const sockaddr*, socklen_t)) {
    RawSocket socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    sockaddr_un address{.sun_family = AF_UNIX};
    path.copy(address.sun_path, sizeof address.sun_path - 1);
    if (attach(socket.fd_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
      throw std::system_error(errno, std::generic_category(), path);
    }
    return socket;
  }

  util::UniqueFd fd_;
};

}  // namespace statecache::test
