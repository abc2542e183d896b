#include "bench/valkey.h"

#include <fmt/core.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <sstream>

#include "protocol/address.h"

namespace statecache::bench {
namespace {

void require(bool holds, std::string_view action) {
  if (!holds) {
    throw std::runtime_error(fmt::format("valkey: can't {}", action));
  }
}

sockaddr_in loopback(uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

uint16_t free_port() {
  const util::UniqueFd fd(::socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address = loopback(0);
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  require(::bind(fd.get(), generic, size) == 0 && ::getsockname(fd.get(), generic, &size) == 0,
          "find a port");
  return ntohs(address.sin_port);
}

}  // namespace

void ValkeyConnection::append_command(std::string& text, std::initializer_list<std::string_view> words) {
  fmt::format_to(std::back_inserter(text), "*{}\r\n", words.size());
  for (const std::string_view word : words) {
    fmt::format_to(std::back_inserter(text), "${}\r\n{}\r\n", word.size(), word);
  }
}

void ValkeyConnection::send(std::string_view text, util::Bytes value) {
  std::array parts{iovec{const_cast<char*>(text.data()), text.size()},
                   iovec{const_cast<std::byte*>(value.data()), value.size()},
                   iovec{const_cast<char*>("\r\n"), value.empty() ? 0U : 2U}};
  const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  const size_t bytes = text.size() + value.size() + parts[2].iov_len;
  require(::sendmsg(fd_.get(), &message, MSG_NOSIGNAL) == static_cast<ssize_t>(bytes), "send");
}

std::string ValkeyConnection::receive_line() {
  size_t end = 0;
  while ((end = received_.find("\r\n", taken_)) == std::string::npos) {
    std::array<char, 1024> more;
    const ssize_t count = ::recv(fd_.get(), more.data(), more.size(), 0);
    require(count > 0, "receive");
    received_.erase(0, std::exchange(taken_, 0)).append(more.data(), static_cast<size_t>(count));
  }
  std::string line = received_.substr(taken_, end - taken_);
  taken_ = end + 2;
  require(!line.starts_with('-'), "go on after " + line);
  return line;
}

void ValkeyConnection::receive_value(util::MutableBytes value) {
  const size_t here = std::min(value.size(), received_.size() - taken_);
  std::memcpy(value.data(), received_.data() + taken_, here);
  taken_ += here;
  const size_t rest = value.size() - here;
  require(
      rest == 0 || ::recv(fd_.get(), value.data() + here, rest, MSG_WAITALL) == static_cast<ssize_t>(rest),
      "receive");
  receive_line();
}

std::string ValkeyConnection::command(std::initializer_list<std::string_view> words) {
  std::string text;
  append_command(text, words);
  send(text);
  text = receive_line();
  if (text.starts_with('$')) {
    text.resize(std::stoul(text.substr(1)));
    receive_value(std::as_writable_bytes(std::span(text)));
  }
  return text;
}

void ValkeyConnection::set(uint64_t first_key, std::span<const util::MutableBytes> values, size_t depth) {
  for (size_t sent = 0, answered = 0; answered < values.size(); ++answered) {
    for (; sent < std::min(values.size(), answered + depth); ++sent) {
      const std::string key = std::to_string(first_key + sent);
      send(fmt::format("*3\r\n$3\r\nSET\r\n${}\r\n{}\r\n${}\r\n", key.size(), key, values[sent].size()),
           values[sent]);
    }
    receive_line();
  }
}

void ValkeyConnection::get(uint64_t first_key, std::span<const util::MutableBytes> values, size_t depth) {
  for (size_t sent = 0, answered = 0; answered < values.size(); ++answered) {
    if (sent - answered <= depth / 2 && sent < values.size()) {
      std::string text;
      for (; sent < std::min(values.size(), answered + depth); ++sent) {
        append_command(text, {"GET", std::to_string(first_key + sent)});
      }
      send(text);
    }
    require(receive_line() == fmt::format("${}", values[answered].size()), "find a value");
    receive_value(values[answered]);
  }
}

void ValkeyConnection::receive_all(std::string& bytes) {
  require(::recv(fd_.get(), bytes.data(), bytes.size(), MSG_WAITALL) == std::ssize(bytes), "receive");
}

void ValkeyConnection::set_in_batches(uint64_t first_key, std::span<const util::MutableBytes> values,
                                      size_t depth) {
  constexpr std::string_view kAnswer = "+OK\r\n";
  std::string text;
  std::string answers(depth * kAnswer.size(), 0);
  for (; !values.empty(); values = values.subspan(depth), text.clear()) {
    for (const util::MutableBytes value : values.first(depth)) {
      const std::string key = std::to_string(first_key++);
      fmt::format_to(std::back_inserter(text), "*3\r\n$3\r\nSET\r\n${}\r\n{}\r\n${}\r\n", key.size(), key,
                     value.size());
      text.append(util::as_text(value)).append("\r\n");
    }
    send(text);
    receive_all(answers);
    require(answers.ends_with(kAnswer), "store a value");
  }
}

void ValkeyConnection::get_in_batches(uint64_t first_key, std::span<const util::MutableBytes> values,
                                      size_t depth) {
  const size_t value_bytes = values.front().size();
  const size_t head_bytes = fmt::format("${}\r\n", value_bytes).size();
  const size_t answer_bytes = head_bytes + value_bytes + 2;
  std::string text;
  std::string answers(depth * answer_bytes, 0);
  for (; !values.empty(); values = values.subspan(depth), text.clear()) {
    for (size_t i = 0; i < depth; ++i) {
      append_command(text, {"GET", std::to_string(first_key++)});
    }
    send(text);
    receive_all(answers);
    for (size_t i = 0; i < depth; ++i) {
      std::memcpy(values[i].data(), answers.data() + i * answer_bytes + head_bytes, value_bytes);
    }
  }
}

std::optional<std::string> Valkey::find(std::string_view ratios) {
  if (std::string named = protocol::environment("STATECACHE_BENCH_VALKEY"); !named.empty()) {
    return named;
  }
  std::istringstream path(protocol::environment("PATH"));
  for (std::string directory; std::getline(path, directory, ':');) {
    if (::access((directory + "/valkey-server").c_str(), X_OK) == 0) {
      return directory + "/valkey-server";
    }
  }
  fmt::print("There is no valkey-server, which leaves out {}.\n", ratios);
  return std::nullopt;
}

Valkey::Valkey(const std::string& program, bool has_append_only_file)
    : port_(free_port()), has_append_only_file_(has_append_only_file) {
  process_.emplace(std::vector<std::string>{program, "--bind", "127.0.0.1", "--port", std::to_string(port_),
                                            "--unixsocket", dir_.path("socket"), "--dir", dir_.path(),
                                            "--save", "", "--appendonly", has_append_only_file ? "yes" : "no",
                                            "--auto-aof-rewrite-percentage", "0"});
  require(test::eventually([&] { return ::access(dir_.path("socket").c_str(), F_OK) == 0; }), "start");
}

ValkeyConnection Valkey::connect(bool over_tcp) const {
  util::UniqueFd fd(::socket(over_tcp ? AF_INET : AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in tcp = loopback(port_);
  sockaddr_un local{.sun_family = AF_UNIX};
  dir_.path("socket").copy(local.sun_path, sizeof local.sun_path - 1);
  const int on = 1;
  const int buffer_bytes = 4 << 20;
  if (over_tcp) {
    ::setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  } else {
    ::setsockopt(fd.get(), SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof buffer_bytes);
  }
  const auto* address =
      over_tcp ? reinterpret_cast<const sockaddr*>(&tcp) : reinterpret_cast<sockaddr*>(&local);
  require(test::eventually(
              [&] { return ::connect(fd.get(), address, over_tcp ? sizeof tcp : sizeof local) == 0; }),
          "connect");
  return ValkeyConnection(std::move(fd));
}

void Valkey::clear() const {
  ValkeyConnection connection = connect();
  connection.command({"FLUSHALL", "SYNC"});
  if (has_append_only_file_) {
    connection.command({"BGREWRITEAOF"});
    test::eventually([&] {
      return connection.command({"INFO", "persistence"}).find("aof_rewrite_in_progress:0") !=
             std::string::npos;
    });
  }
}

}  // namespace statecache::bench
