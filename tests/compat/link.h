// Frames as plain bytes on a Unix socket. It uses nothing of lib/protocol, so that it can't change along with
// that. For one thread at a time, apart from shut_down(). Failures throw.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>
#include <xxhash.h>

#include <array>
#include <cstring>
#include <string>
#include <system_error>
#include <vector>

#include "compat/frozen.h"
#include "util/unique_fd.h"

namespace statecache::test {

struct RawFrame {
  static constexpr size_t kHeaderBytes = 32;
  static constexpr size_t kType = 4;
  static constexpr size_t kRequestId = 8;
  static constexpr size_t kMessageBytes = 12;
  static constexpr size_t kPayloadBytes = 16;
  static constexpr size_t kChecksum = 24;

  std::string bytes;               // empty at the end of the stream
  std::vector<std::string> files;  // the SHA-256 of each descriptor's content

  template <class Number>
  Number get(size_t offset) const {
    Number number = 0;
    bytes.copy(reinterpret_cast<char*>(&number), sizeof number, offset);
    return number;
  }
  template <class Number>
  void set(size_t offset, Number number) {
    bytes.replace(offset, sizeof number, reinterpret_cast<const char*>(&number), sizeof number);
  }

  uint16_t type() const { return get<uint16_t>(kType); }
  std::string message() const { return bytes.substr(kHeaderBytes, get<uint32_t>(kMessageBytes)); }
  std::string body() const { return bytes.substr(kHeaderBytes); }

  // With the checksum that its other bytes call for.
  RawFrame sealed() const {
    RawFrame frame = *this;
    const std::string text = message();
    frame.set<uint64_t>(kChecksum,
                        XXH3_64bits_withSeed(text.data(), text.size(), XXH3_64bits(bytes.data(), kChecksum)));
    return frame;
  }

  RawFrame with_message(const std::string& text) const {
    RawFrame frame = {bytes.substr(0, kHeaderBytes) + text};
    frame.set(kMessageBytes, static_cast<uint32_t>(text.size()));
    return frame.sealed();
  }
};

class Link {
 public:
  static Link connect(const std::string& path) { return open(path, ::connect); }
  static Link listen(const std::string& path) {
    Link listener = open(path, ::bind);
    ::listen(listener.fd_.get(), 1);
    return listener;
  }

  Link accept() const { return Link(::accept4(fd_.get(), nullptr, nullptr, SOCK_CLOEXEC)); }
  void shut_down() const { ::shutdown(fd_.get(), SHUT_RDWR); }
  void send(const std::string& bytes) const { ::send(fd_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL); }

  RawFrame receive() const {
    RawFrame frame = {std::string(RawFrame::kHeaderBytes, '\0')};
    iovec part{frame.bytes.data(), frame.bytes.size()};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(32 * sizeof(int))> control{};
    msghdr header{
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
    if (::recvmsg(fd_.get(), &header, MSG_WAITALL | MSG_CMSG_CLOEXEC) != RawFrame::kHeaderBytes) {
      return {};
    }
    const cmsghdr* rights = CMSG_FIRSTHDR(&header);
    for (size_t at = 0; rights != nullptr && CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int passed = -1;
      std::memcpy(&passed, CMSG_DATA(rights) + at, sizeof passed);
      const util::UniqueFd file(passed);
      frame.files.push_back(sha256_hex(read_file("/proc/self/fd/" + std::to_string(passed))));
    }
    std::string body(
        frame.get<uint32_t>(RawFrame::kMessageBytes) + frame.get<uint64_t>(RawFrame::kPayloadBytes), '\0');
    ::recv(fd_.get(), body.data(), body.size(), MSG_WAITALL);
    frame.bytes += body;
    return frame;
  }

  std::string receive_line() const {
    std::string line;
    for (char letter = 0; ::recv(fd_.get(), &letter, 1, 0) == 1 && letter != '\n';) {
      line += letter;
    }
    return line;
  }

 private:
  explicit Link(int fd) : fd_(fd) {
    const timeval limit{kPatience.count(), 0};
    ::setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  }

  static Link open(const std::string& path, int (*attach)(int, const sockaddr*, socklen_t)) {
    Link link(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    sockaddr_un address{.sun_family = AF_UNIX};
    path.copy(address.sun_path, sizeof address.sun_path - 1);
    if (attach(link.fd_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
      throw std::system_error(errno, std::generic_category(), path);
    }
    return link;
  }

  util::UniqueFd fd_;
};

}  // namespace statecache::test
