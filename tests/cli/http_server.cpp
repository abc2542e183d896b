#include "cli/http_server.h"

#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <optional>
#include <system_error>

namespace statecache::test {
namespace {

// Nothing if the client leaves before its request is complete.
std::optional<HttpRequest> read_request(int connection) {
  constexpr std::string_view kLength = "Content-Length: ";
  std::string text;
  std::array<char, 4096> buffer{};
  for (ssize_t bytes = 0; (bytes = ::read(connection, buffer.data(), buffer.size())) > 0;) {
    text.append(buffer.data(), static_cast<size_t>(bytes));
    const size_t end = text.find("\r\n\r\n");
    if (end == std::string::npos) {
      continue;
    }
    const size_t path = text.find(' ') + 1;
    HttpRequest request = {.path = text.substr(path, text.find(' ', path) - path),
                           .headers = text.substr(0, end + 2),
                           .body = text.substr(end + 4)};
    const size_t length = request.headers.find(kLength);
    if (length == std::string::npos ||
        request.body.size() >= std::stoul(text.substr(length + kLength.size()))) {
      return request;
    }
  }
  return std::nullopt;
}

}  // namespace

HttpServer::HttpServer(Handler handler)
    : handler_(std::move(handler)), listener_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  if (::bind(listener_, generic, size) != 0 || ::listen(listener_, SOMAXCONN) != 0 ||
      ::getsockname(listener_, generic, &size) != 0) {
    throw std::system_error(errno, std::generic_category(), "can't listen on the loopback address");
  }
  url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
  thread_ = std::thread([this] { serve(); });
}

HttpServer::~HttpServer() {
  ::shutdown(listener_, SHUT_RDWR);  // makes accept() fail
  thread_.join();
  ::close(listener_);
}

void HttpServer::serve() const {
  for (int connection = -1; (connection = ::accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
    if (const auto request = read_request(connection)) {
      const HttpResponse response = handler_(*request);
      const std::string text =
          fmt::format("HTTP/1.1 {} \r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}", response.status,
                      response.body.size(), response.body);
      ::send(connection, text.data(), text.size(), MSG_NOSIGNAL);
    }
    ::close(connection);
  }
}

}  // namespace statecache::test
